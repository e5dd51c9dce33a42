"""Carries text through a model in float32 and as encoded, and compares the two at the head.

The reported fidelity is thus that of the arithmetic that will serve the model. The work is done on
a thread of its own, a few ops behind the encoding, which would leave all cores but one idle.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddock.engine import _kernels, machine
from paddock.engine.graph import Graph, Linear, Op
from paddock.engine.stepwise import StepwiseModel
from paddock.engine.workspace import Tensors
from paddock.prepare.corpus import measurement_texts
from paddock.prepare.fidelity import FidelityMeter, LabelMeter
from paddock.prepare.samples import token_rows
from paddock.spec.preparation import Fidelity
from paddock.text.codec import TextCodec

_TOKENS = 1536
_MOST_OPS_BEHIND = 3  # each holds its matrix in memory


class Measurement:
    def __init__(
        self, graph: Graph, codec: TextCodec, embeddings: NDArray[Any], threads: int
    ) -> None:
        texts = measurement_texts()
        tokens = token_rows(codec, texts, -(-_TOKENS // len(texts)) + 1)
        embedded = embeddings[tokens[:, :-1]]
        executor = _kernels.Executor(machine.instruction_set(), threads)
        self._original = StepwiseModel(graph, embedded, executor)
        self._quantized = StepwiseModel(graph, embedded.astype(ml_dtypes.bfloat16), executor)
        self._meter = LabelMeter() if graph.labels else FidelityMeter(tokens[:, 1:].ravel())
        # Overflow is reported once, by the meter.
        self._thread = ThreadPoolExecutor(1, initializer=partial(np.seterr, all="ignore"))
        self._unfinished = deque[Future[None]]()

    def apply(self, op: Op, exact: Tensors, rounded: Tensors) -> None:
        def work() -> None:
            self._original.apply(op, exact)
            self._quantized.apply(op, rounded)

        self._begin(work)

    def compare(self, first_id: int, head: Linear, exact: Tensors, rounded: Tensors) -> None:
        """`head` is a slice of the model's."""

        def work() -> None:
            original = self._original.project(head, exact)
            self._meter.add(first_id, original, self._quantized.project(head, rounded))

        self._begin(work)

    def result(self) -> Fidelity:
        self._catch_up(0)
        return self._meter.result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _begin(self, work: Callable[[], None]) -> None:
        self._unfinished.append(self._thread.submit(work))
        self._catch_up(_MOST_OPS_BEHIND)

    def _catch_up(self, ops_behind: int) -> None:
        while len(self._unfinished) > ops_behind:
            self._unfinished.popleft().result()
