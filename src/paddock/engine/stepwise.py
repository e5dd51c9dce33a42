"""Runs fixed texts on the kernels an op at a time, so that only that op's weights need exist."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddock.engine import _kernels
from paddock.engine.graph import Graph, Linear, Op
from paddock.engine.kv_pool import KvPool
from paddock.engine.model import Segment
from paddock.engine.tensors import Floats
from paddock.engine.workspace import Tensors, Workspace


class StepwiseModel:
    """Carries texts of one length, given as `embedded[text, position]`."""

    def __init__(self, graph: Graph, embedded: NDArray[Any], executor: _kernels.Executor) -> None:
        texts, length, _ = embedded.shape
        pages = -(-length // _kernels.PAGE_TOKENS)
        self._segments = [
            Segment(0, length, length, range(text * pages, (text + 1) * pages))
            for text in range(texts)
        ]
        self._norm_epsilon = graph.config.rms_norm_eps
        self._cache = KvPool(graph.config, texts * pages, layers=1).layer(0)
        self._executor = executor
        self._workspace = Workspace(graph, texts * length, length)
        self._workspace.hidden[:] = embedded.reshape(texts * length, -1)

    def apply(self, op: Op, tensors: Tensors) -> None:
        self._executor.run(self._workspace.bind_layer((op,), tensors, self._cache), self._segments)

    def source(self, op: Linear, tensors: Tensors) -> Floats:
        """What the op's matrix is about to multiply, a row for each token."""
        rows = self._workspace.buffer(op.source, op.width)[:, : op.width]
        if op.norm is None:
            return rows
        sizes = np.sqrt(np.vecdot(rows, rows) / op.width + self._norm_epsilon)
        normed: Floats = rows / sizes[:, None] * tensors[op.norm].arrays["values"]
        return normed

    def project(self, op: Linear, tensors: Tensors) -> Floats:
        """The op's result, valid until the next call."""
        self.apply(op, tensors)
        return self._workspace.buffer(op.target, op.target_width)[:, : op.target_width]
