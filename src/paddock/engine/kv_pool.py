"""The memory that holds keys and values. `prefix_tree` knows what is in it."""

import numpy as np
from numpy.typing import NDArray

from paddock.engine import _kernels
from paddock.engine.config import ModelConfig
from paddock.engine.memory import aligned_zeros


def page_bytes(config: ModelConfig) -> int:
    heads = config.num_hidden_layers * config.num_key_value_heads
    return heads * _kernels.head_page_bytes(config.head_dim)


class KvPool:
    """Each page is contiguous, so the system commits memory only as pages come into use."""

    def __init__(self, config: ModelConfig, pages: int, layers: int | None = None) -> None:
        head_bytes = _kernels.head_page_bytes(config.head_dim)
        shape = (pages, layers or config.num_hidden_layers, config.num_key_value_heads, head_bytes)
        self.pages = aligned_zeros(shape, np.uint8)

    def layer(self, index: int) -> NDArray[np.uint8]:
        return self.pages[:, index]

    def copy(self, source: int, target: int) -> None:
        self.pages[target] = self.pages[source]
