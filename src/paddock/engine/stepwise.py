"""Runs fixed texts on the kernels a layer at a time, so that only one layer need exist."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddock.engine import _kernels, machine
from paddock.engine.graph import Graph, Layer, Linear
from paddock.engine.kv_pool import KvPool
from paddock.engine.model import Segment
from paddock.engine.tensors import EncodedTensor, Floats
from paddock.engine.workspace import Tensors, Workspace


class StepwiseModel:
    def __init__(
        self, graph: Graph, embedding: EncodedTensor, token_ids: NDArray[np.intp], threads: int
    ) -> None:
        texts, length = token_ids.shape
        pages = -(-length // _kernels.PAGE_TOKENS)
        self._segments = [
            Segment(0, length, length, range(text * pages, (text + 1) * pages))
            for text in range(texts)
        ]
        self._cache = KvPool(graph.config, texts * pages, layers=1).layer(0)
        self._executor = _kernels.Executor(machine.instruction_set(), threads)
        self._workspace = Workspace(graph, token_ids.size, length)
        table = embedding.arrays["values"].view(ml_dtypes.bfloat16)
        self._workspace.hidden[:] = table[token_ids.ravel()]

    def apply_layer(self, layer: Layer, tensors: Tensors) -> None:
        self._executor.run(self._workspace.bind_layer(layer, tensors, self._cache), self._segments)

    def project(self, op: Linear, tensors: Tensors) -> Floats:
        """The op's result, valid until the next call."""
        self._executor.run([self._workspace.bind_linear(op, tensors)], self._segments)
        return self._workspace.buffer(op.target, op.target_width)[:, : op.target_width]
