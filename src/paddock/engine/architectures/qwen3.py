"""Qwen3: Qwen2 with a norm on each query and key head."""

from paddock.engine.architectures import qwen2
from paddock.engine.architectures.decoder import decoder_layer
from paddock.engine.config import ModelConfig
from paddock.engine.graph import Layer

NAME = "Qwen3"
DEFAULTS = {**qwen2.DEFAULTS, "head_dim": 128}


def layer(config: ModelConfig, index: int) -> Layer:
    bias, window = config.attention_bias, qwen2.window(config, index)
    return decoder_layer(
        config, index, qkv_bias=bias, output_bias=bias, head_norms=True, window=window
    )
