"""A checkpoint's tensors, checked against the graph that will use them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddock.engine.graph import Graph
from paddock.engine.tensors import Floats
from paddock.errors import CheckpointError
from paddock.prepare.checkpoint import Checkpoint


class Weights:
    """Making one checks every shape, so that a wrong one fails before any work is done."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph) -> None:
        self.graph = graph
        self._checkpoint = checkpoint
        self._stand_ins: dict[str, str] = {}
        pair = graph.embedding, graph.head.projections[0].weight
        tied = graph.config.tie_word_embeddings and not graph.labels
        if tied:
            self._stand_ins = {a: b for a, b in (pair, pair[::-1]) if a not in checkpoint}
        elif pair[1] not in checkpoint and not graph.labels:
            raise CheckpointError(
                f"The checkpoint has no {pair[1]}, and its config.json does not tie it to the "
                'embeddings. Save the model with its head, or set "tie_word_embeddings": true.'
            )
        self.parameters = 0
        shapes = dict(graph.tensor_shapes())
        for name, expected in shapes.items():
            stored = self._stand_ins.get(name, name)
            if (shape := checkpoint.shape(stored)) != expected:
                raise CheckpointError(
                    f"Tensor {stored} has the shape {list(shape)}, and config.json calls for "
                    f"{list(expected)}. Use the config.json that was saved with these weights."
                )
            if not (tied and name == pair[1]):
                self.parameters += math.prod(shape)
        for name in checkpoint:
            if name.startswith("model.layers.") and name not in shapes and "rotary" not in name:
                raise CheckpointError(
                    f"The checkpoint has the tensor {name!r:.200}, which the model in config.json "
                    "would ignore. Use the config.json that was saved with these weights."
                )

    def stored(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        return self._checkpoint.read(self._stand_ins.get(name, name), rows)

    def floats(self, name: str, rows: slice | None = None) -> Floats:
        return self.stored(name, rows).astype(np.float32, copy=False)
