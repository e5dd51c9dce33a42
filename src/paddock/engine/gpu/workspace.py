"""The memory that a step works in. It is all set aside at the start, and never moves."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paddock.engine._kernels import BLOCK_DEPTH
from paddock.engine.cache.cache import CacheShape
from paddock.engine.encodings import round_up
from paddock.engine.executor import Segment
from paddock.engine.gpu.card import ALIGNMENT, Card
from paddock.engine.gpu.step import StepLayout, StepLimits
from paddock.engine.graph import Attention, Buffer, DeltaRule, Graph, Linear, Route, Routing
from paddock.engine.rope import Rope
from paddock.errors import ConfigurationError

_MOST_VALUES = 2**31  # kernels find their place in a buffer with 32 bits


class Choices(NamedTuple):
    """Each token's experts and their shares, and for each expert the choices that fell on it."""

    experts: Tensor
    shares: Tensor
    counts: Tensor
    members: Tensor


class Workspace:
    """On PyTorch's "meta" device it takes no memory, and still says how much it would."""

    def __init__(self, card: Card, graph: Graph, cache: CacheShape, limits: StepLimits) -> None:
        self.card, self.cache, self.limits = card, cache, limits
        self.nbytes = 0
        self.layout = StepLayout(graph, cache, limits)
        self.step = self._zeros(self.layout.size, dtype=torch.int32)
        self.drawn = self._zeros(limits.sequences, dtype=torch.int64)  # by the last step's outputs
        self.outputs = self._zeros(limits.sequences, graph.head.source.width)  # the head's rows
        self._buffers: dict[str, Tensor] = {}
        self._add_buffers(graph)

        # What passes between the kernels of one op.
        rows = limits.tokens
        linears = [op for op in graph.ops if isinstance(op, Linear)]
        attentions = [op for op in graph.ops if isinstance(op, Attention)]
        depth = max(op.source.rows * round_up(op.source.width, BLOCK_DEPTH) for op in linears)
        widths = [op.source.width for op in graph.ops if isinstance(op, Attention | DeltaRule)]
        self.floats = self._zeros(rows * max([depth, *widths]))
        self.rounded = self._zeros(rows * depth, dtype=torch.int8)
        self.peaks, self.squares, self.steps = (
            self._zeros(rows * depth // BLOCK_DEPTH) for _ in range(3)
        )
        self.fold_sums = self._zeros(
            limits.folds * max([1, *(op.target.width for op in attentions)])
        )
        self.fold_scales = self._zeros(
            limits.folds * 2 * max([1, *(op.heads for op in attentions)])
        )

        routings = {op.routing for op in graph.ops if isinstance(op, Route)}
        self.choices = {routing: self._choices(routing) for routing in routings}
        self.rotary = {rope: self._rotary(rope) for rope in {op.rope for op in attentions} if rope}

    def view(self, buffer: Buffer) -> Tensor:
        if buffer.name not in self._buffers:  # the quantizer runs slices of the head
            self._add_buffer(buffer.name, self.limits.tokens, buffer.width)
        return self._buffers[buffer.name][:, buffer.start : buffer.start + buffer.width]

    def table(self, name: object) -> Tensor:
        return self.step[self.layout.tables[name]]

    def describe(self, token_ids: Sequence[int], segments: Sequence[Segment]) -> None:
        """Tells the kernels that are queued after this what to compute."""
        step = self.layout.describe(token_ids, segments)
        self.step[: len(step)] = self.card.upload(step)

    def _add_buffers(self, graph: Graph) -> None:
        buffers = [each for op in graph.ops for each in op.buffers()]
        for name in dict.fromkeys(each.name for each in buffers):
            parts = {each for each in buffers if each.name == name}
            tokens = self.limits.sequences if name == graph.head.target.name else self.limits.tokens
            rows = tokens * max(each.rows for each in parts)
            self._add_buffer(name, rows, max(each.start + each.width for each in parts))

    def _add_buffer(self, name: str, rows: int, width: int) -> None:
        self._buffers[name] = self._zeros(rows, round_up(width, ALIGNMENT))

    def _choices(self, routing: Routing) -> Choices:
        rows = self.limits.tokens
        return Choices(
            self._zeros(rows * routing.chosen, dtype=torch.int32),
            self._zeros(rows * routing.chosen),
            self._zeros(routing.experts, dtype=torch.int32),
            self._zeros(routing.experts, rows, dtype=torch.int32),
        )

    def _rotary(self, rope: Rope) -> Tensor:
        tables = self.card.tensor(rope.tables(self.limits.context))
        self.nbytes += tables.nbytes
        return tables

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = self.card.zeros(*shape, dtype=dtype)
        if tensor.numel() >= _MOST_VALUES:
            raise ConfigurationError(
                "The model is too wide for the native engine on a GPU. Use --backend vllm."
            )
        self.nbytes += tensor.nbytes
        return tensor
