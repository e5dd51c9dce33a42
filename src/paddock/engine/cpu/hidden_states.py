"""Runs the first layers of a model, for the state that each token has there."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from paddock.engine import _kernels
from paddock.engine.cache.cache import CacheShape
from paddock.engine.cpu.cache_memory import CacheMemory
from paddock.engine.cpu.workspace import Workspace
from paddock.engine.executor import Segment
from paddock.engine.graph import DeltaRule, Graph
from paddock.engine.tensors import Floats, Tensors, widen_bf16

_STEP_TOKENS = 240


def first_layers(graph: Graph, count: int) -> Graph:
    return replace(graph, layers=graph.layers[:count])


class HiddenStates:
    """For one thread at a time. Nothing of a text outlasts the call that reads it."""

    def __init__(
        self, graph: Graph, tensors: Tensors, threads: _kernels.Threads, max_tokens: int
    ) -> None:
        ops = [op for layer in graph.layers for op in layer]
        pages = -(-max_tokens // _kernels.PAGE_TOKENS)
        memory = CacheMemory(ops, CacheShape(pages=pages, states=1))
        self._pages, self._threads = range(pages), threads
        self._workspace = workspace = Workspace(graph, _STEP_TOKENS, max_tokens)
        self._tables = [(each, tensors[each.table].arrays["values"]) for each in graph.embeddings]
        self._kernels = [kernel for op in ops for kernel in workspace.bind(op, tensors, memory)]
        self._hidden = workspace.view(graph.head.source)
        self._can_rewind = not any(isinstance(op, DeltaRule) for op in ops)

    def read(self, opening: Sequence[int], endings: Sequence[Sequence[int]]) -> Iterator[Floats]:
        """For each ending, a row for each token of the opening and then of itself."""
        known = self._hidden[:0]
        for ending in endings:
            ids, steps = [*opening, *ending], [known]
            for start in range(len(known), len(ids), _STEP_TOKENS):
                steps.append(self._step(ids[start : start + _STEP_TOKENS], start))
            yield (states := np.concatenate(steps))
            if self._can_rewind:  # the next ending overwrites this one in the cache
                known = states[: len(opening)]

    def _step(self, ids: list[int], start: int) -> Floats:
        for embedding, table in self._tables:
            self._workspace.embed(embedding, widen_bf16(table[ids]))
        self._threads.run(self._kernels, [Segment(start, len(ids), len(ids), self._pages)])
        return self._hidden[: len(ids)].copy()
