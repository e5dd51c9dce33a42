"""Llama 2 and 3, and SmolLM2."""

from paddock.engine.architectures.decoder import decoder_layer
from paddock.engine.config import ModelConfig
from paddock.engine.graph import Layer

NAME = "Llama"
DEFAULTS = {"max_position_embeddings": 2048}


def layer(config: ModelConfig, index: int) -> Layer:
    bias = config.attention_bias
    return decoder_layer(config, index, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)
