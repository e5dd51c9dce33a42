"""A whole model on the kernels: a batch of tokens in, logits out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddock.engine import _kernels
from paddock.engine.graph import Graph
from paddock.engine.kv_pool import KvPool
from paddock.engine.tensors import Floats
from paddock.engine.workspace import Tensors, Workspace


class Segment(NamedTuple):
    """Consecutive tokens of one sequence."""

    start: int
    length: int
    outputs: int  # how many of the last tokens need logits
    pages: Sequence[int]


class Model:
    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        executor: _kernels.Executor,
        *,
        pages: int,
        step_tokens: int,
        max_context: int,
    ) -> None:
        self.step_tokens = step_tokens
        self.pool = KvPool(graph.config, pages)
        self._executor = executor
        self._embedding = tensors[graph.embedding].arrays["values"]
        if self._embedding.shape != (graph.config.vocab_size, graph.config.hidden_size):
            raise ValueError("the embedding has the wrong shape")
        workspace = Workspace(graph, step_tokens, max_context)
        self._ops: list[_kernels.Op] = []
        for index, layer in enumerate(graph.layers):
            is_last = index == len(graph.layers) - 1
            cache = self.pool.layer(index)
            self._ops += workspace.bind_layer(layer, tensors, cache, is_last=is_last)
        self._ops.append(workspace.bind_linear(graph.head, tensors))
        self._hidden = workspace.hidden
        width = graph.head.target_width
        self._logits = workspace.buffer(graph.head.target, width)[:, :width]

    def forward(self, token_ids: Sequence[int], segments: Sequence[Segment]) -> Floats:
        """One row for each output, valid until the next call."""
        # A bf16 is the upper half of a float.
        rows = self._embedding[list(token_ids)].astype(np.uint32) << 16
        self._hidden[: len(token_ids)] = rows.view(np.float32)
        self._executor.run(self._ops, segments)
        return self._logits[: sum(segment.outputs for segment in segments)]
