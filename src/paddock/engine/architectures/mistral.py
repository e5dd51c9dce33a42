"""Mistral: a sliding window on every layer, where there is one."""

from paddock.engine.architectures.decoder import decoder_layer
from paddock.engine.config import ModelConfig
from paddock.engine.graph import Layer

NAME = "Mistral"
DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def layer(config: ModelConfig, index: int) -> Layer:
    return decoder_layer(config, index, window=config.window(index, slides=True))
