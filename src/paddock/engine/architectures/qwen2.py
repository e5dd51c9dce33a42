"""Qwen2 and 2.5: biased queries, keys and values, and a window on the later layers if asked."""

from paddock.engine.architectures.decoder import decoder_layer
from paddock.engine.config import ModelConfig
from paddock.engine.graph import Layer

NAME = "Qwen2"
DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def layer(config: ModelConfig, index: int) -> Layer:
    return decoder_layer(config, index, qkv_bias=True, window=window(config, index))


def window(config: ModelConfig, index: int) -> int | None:
    if not config.use_sliding_window:
        return None
    return config.window(index, slides=index >= config.max_window_layers)
