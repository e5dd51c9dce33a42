"""The layer that Llama and its relatives share."""

from paddock.engine.config import ModelConfig
from paddock.engine.graph import HIDDEN, Attention, Layer, Linear, Projection


def decoder_layer(
    config: ModelConfig,
    index: int,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
    window: int | None = None,
) -> Layer:
    layer = f"model.layers.{index}"
    attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    hidden, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    return (
        Linear(
            f"{attention}.qkv",
            source=HIDDEN,
            target="qkv",
            width=hidden,
            norm=f"{layer}.input_layernorm.weight",
            projections=(
                Projection(f"{attention}.q_proj", queries, qkv_bias),
                Projection(f"{attention}.k_proj", keys, qkv_bias),
                Projection(f"{attention}.v_proj", keys, qkv_bias),
            ),
        ),
        Attention(
            source="qkv",
            target="attended",
            window=window,
            query_norm=f"{attention}.q_norm.weight" if head_norms else None,
            key_norm=f"{attention}.k_norm.weight" if head_norms else None,
        ),
        Linear(
            f"{attention}.out",
            source="attended",
            target=HIDDEN,
            width=queries,
            projections=(Projection(f"{attention}.o_proj", hidden, output_bias),),
            output="add",
        ),
        Linear(
            f"{mlp}.gate_up",
            source=HIDDEN,
            target="inner",
            width=hidden,
            norm=f"{layer}.post_attention_layernorm.weight",
            projections=(
                Projection(f"{mlp}.gate_proj", inner, mlp_bias),
                Projection(f"{mlp}.up_proj", inner, mlp_bias),
            ),
            output="swiglu",
        ),
        Linear(
            f"{mlp}.down",
            source="inner",
            target=HIDDEN,
            width=inner,
            projections=(Projection(f"{mlp}.down_proj", hidden, mlp_bias),),
            output="add",
        ),
    )
