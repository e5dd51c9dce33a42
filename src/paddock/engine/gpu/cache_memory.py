"""The memory of the cache's pools. `engine.cache` knows what is in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from paddock.engine._kernels import PAGE_TOKENS
from paddock.engine.cache.cache import CacheShape, pool_of
from paddock.engine.encodings import round_up
from paddock.engine.executor import Copy, Pool
from paddock.engine.gpu.card import ALIGNMENT, Card
from paddock.engine.graph import Attention, DeltaRule, Graph, Op


def slot_bytes(card: Card, graph: Graph, window: int) -> dict[Pool, int]:
    sizes = dict.fromkeys(Pool, 0)
    for _, pool, size in _parts(graph.ops, window):
        sizes[pool] += size * _type_of(card, pool).itemsize
    return sizes


class CacheMemory:
    """A layer's slots lie together, so that one kernel reads few of the card's memory pages."""

    def __init__(self, card: Card, ops: Iterable[Op], shape: CacheShape) -> None:
        alike = defaultdict[tuple[Pool, int], list[str]](list)
        for name, pool, size in _parts(ops, shape.window):
            alike[pool, size].append(name)
        self.layers: dict[str, Tensor] = {}  # as [slot, value]
        self.stacks: dict[Pool, list[Tensor]] = {pool: [] for pool in Pool}
        for (pool, size), names in alike.items():
            stack = card.zeros(len(names), shape.slots[pool], size, dtype=_type_of(card, pool))
            self.layers |= zip(names, stack, strict=True)
            self.stacks[pool].append(stack)

    def copy(self, copy: Copy) -> None:
        if copy.source != copy.target:
            for stack in self.stacks[copy.pool]:
                stack[:, copy.target] = stack[:, copy.source]


def memory_values(op: DeltaRule) -> int:
    """How many of a state's values come before the filter's inputs."""
    return round_up(op.value_heads * op.value_dim * op.key_dim, ALIGNMENT)


def _parts(ops: Iterable[Op], window: int) -> Iterator[tuple[str, Pool, int]]:
    """Each layer's name, its pool and its values in a slot."""
    for op in ops:
        if isinstance(op, Attention) and op.stores:
            size = op.cache.heads * 2 * PAGE_TOKENS * op.cache.head_dim
            yield op.cache.name, pool_of(op.cache, window), size
        elif isinstance(op, DeltaRule):
            size = memory_values(op) + op.taps * op.source.width
            yield op.name, Pool.STATES, round_up(size, ALIGNMENT)


def _type_of(card: Card, pool: Pool) -> torch.dtype:
    return torch.float32 if pool is Pool.STATES else card.operand
