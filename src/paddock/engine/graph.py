"""A model as a list of operations on named buffers.

The same description drives the kernels, the quantizer and the float reference that checks both.
Tensors go by their names in the checkpoint.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from paddock.engine.config import ModelConfig

HIDDEN = "hidden"
LOGITS = "logits"

Shapes = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Projection:
    module: str
    rows: int
    has_bias: bool = False

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"

    @property
    def bias(self) -> str:
        return f"{self.module}.bias"


@dataclass(frozen=True)
class Linear:
    """Projections of one source, fused into the matrix `name`.

    "store" puts their results side by side in `target`, and "add" adds them to it. "swiglu" takes
    two, and stores silu(first) * second.
    """

    name: str
    source: str
    target: str
    width: int
    projections: tuple[Projection, ...]
    norm: str | None = None  # RMSNorm weights for the source
    output: Literal["store", "add", "swiglu"] = "store"

    @property
    def size(self) -> int:
        return self.width * sum(projection.rows for projection in self.projections)

    @property
    def target_width(self) -> int:
        rows = sum(projection.rows for projection in self.projections)
        return rows // 2 if self.output == "swiglu" else rows

    def vectors(self, config: ModelConfig) -> Shapes:
        if self.norm:
            yield self.norm, (self.width,)
        yield from ((part.bias, (part.rows,)) for part in self.projections if part.has_bias)


@dataclass(frozen=True)
class Attention:
    """Causal attention with rotary positions. `source` holds queries, keys and values."""

    source: str
    target: str
    window: int | None = None
    query_norm: str | None = None
    key_norm: str | None = None

    def vectors(self, config: ModelConfig) -> Shapes:
        yield from ((name, (config.head_dim,)) for name in (self.query_norm, self.key_norm) if name)


Op = Linear | Attention
Layer = tuple[Op, ...]


@dataclass(frozen=True)
class Graph:
    """Tokens are embedded into `HIDDEN`, each layer updates it, and the head reads it."""

    architecture: str
    config: ModelConfig
    embedding: str
    layers: tuple[Layer, ...]
    head: Linear
    labels: tuple[str, ...] = ()  # what a classifier's head scores, in place of the vocabulary

    def ops(self) -> Iterator[Op]:
        for layer in self.layers:
            yield from layer
        yield self.head

    def tensor_shapes(self) -> Shapes:
        """Everything that a checkpoint must hold."""
        yield self.embedding, (self.config.vocab_size, self.config.hidden_size)
        for op in self.ops():
            yield from op.vectors(self.config)
            if isinstance(op, Linear):
                yield from ((part.weight, (part.rows, op.width)) for part in op.projections)
