"""A BERT classifier with no PyTorch: its products run on the kernels, and the rest in NumPy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from paddock.engine import _kernels
from paddock.engine.cpu.workspace import Workspace
from paddock.engine.encodings import (
    Basis,
    encode_int8,
    encode_vector,
    fuse,
    round_up,
    widest_rotation,
)
from paddock.engine.executor import Segment
from paddock.engine.graph import Buffer, Graph, Linear, Projection
from paddock.engine.tensors import EncodedTensor, Floats, Tensors

_TABLES = tuple(
    f"bert.embeddings.{kind}_embeddings.weight" for kind in ("word", "position", "token_type")
)


class BertConfig(BaseModel):
    model_type: Literal["bert"]
    hidden_act: Literal["gelu"]
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    max_position_embeddings: int
    layer_norm_eps: float

    def graph(self) -> Graph:
        """Its products alone. Each is fed and read from outside."""
        width, inner = self.hidden_size, self.intermediate_size
        attention = [f"attention.self.{part}" for part in ("query", "key", "value")]
        layers = tuple(
            (
                _product(width, width, *(f"{layer}.{name}" for name in attention)),
                _product(width, width, f"{layer}.attention.output.dense"),
                _product(width, inner, f"{layer}.intermediate.dense"),
                _product(inner, width, f"{layer}.output.dense"),
            )
            for layer in self.layer_names
        )
        pooler = _product(width, width, "bert.pooler.dense")
        return Graph("BertModel", (), layers, pooler, self.max_position_embeddings)

    @property
    def layer_names(self) -> list[str]:
        return [f"bert.encoder.layer.{index}" for index in range(self.num_hidden_layers)]


class Classification(NamedTuple):
    logits: Floats
    states: Floats  # a row for each token, from the last layer


def encode_bert(
    config: BertConfig, read: Callable[[str], Floats]
) -> Iterator[tuple[str, EncodedTensor]]:
    """A checkpoint's tensors as `Bert` takes them, with the matrices at 8 bits."""
    norms = (f"{x}.{y}output" for x in config.layer_names for y in ("attention.", ""))
    modules = ("classifier", *(f"{name}.LayerNorm" for name in ("bert.embeddings", *norms)))
    for name in (*_TABLES, *(f"{x}.{y}" for x in modules for y in ("weight", "bias"))):
        yield name, encode_vector(read(name))
    for op in _products(config.graph()):
        yield from ((name, encode_vector(read(name))) for name, _ in op.vectors())
        depth = round_up(op.source.width, _kernels.BLOCK_DEPTH)
        rotation = widest_rotation(depth)
        basis = Basis(np.ones(op.source.width, np.float32), rotation, scale_group=rotation)
        yield op.name, encode_int8(fuse(op, [read(name) for name, _ in op.weights()]), basis)


class Bert:
    """For one thread at a time."""

    def __init__(self, config: BertConfig, tensors: Tensors, threads: _kernels.Threads) -> None:
        graph, longest = config.graph(), config.max_position_embeddings
        self._config, self._tensors, self._threads = config, tensors, threads
        self._workspace = workspace = Workspace(graph, longest, longest)
        self._products = [
            (op, workspace.bind_linear(op, tensors, range(1))) for op in _products(graph)
        ]

    def classify(self, ids: Sequence[int]) -> Classification:
        products = iter(self._products)
        text = [Segment(0, len(ids), len(ids), pages=range(len(ids)))]  # no product reads a page

        def multiply(rows: Floats) -> Floats:
            """By the next matrix. The result is valid until the one after."""
            op, kernel = next(products)
            self._workspace.view(op.source)[: len(rows)] = rows
            self._threads.run([kernel], text)
            return self._workspace.view(op.target)[: len(rows)]

        words, positions, kinds = map(self._values, _TABLES)
        states = self._norm(words[list(ids)] + positions[: len(ids)] + kinds[0], "bert.embeddings")
        for layer in self._config.layer_names:
            attended = multiply(self._attend(multiply(states)))
            states = self._norm(states + attended, f"{layer}.attention.output")
            states = self._norm(states + multiply(_gelu(multiply(states))), f"{layer}.output")
        pooled = np.tanh(multiply(states[:1])[0])
        logits = self._values("classifier.weight") @ pooled + self._values("classifier.bias")
        return Classification(logits, states)

    def _attend(self, fused: Floats) -> Floats:
        heads = self._config.num_attention_heads
        queries, keys, values = fused.reshape(len(fused), 3, heads, -1).transpose(1, 2, 0, 3)
        scores = queries @ keys.mT * np.float32(keys.shape[-1] ** -0.5)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed: Floats = weights @ values / weights.sum(axis=-1, keepdims=True)
        return mixed.transpose(1, 0, 2).reshape(len(fused), -1)

    def _norm(self, rows: Floats, module: str) -> Floats:
        means: Floats = rows.mean(axis=1, keepdims=True)
        rows = rows - means
        variances = np.vecdot(rows, rows)[:, None] / rows.shape[1]
        rows *= 1 / np.sqrt(variances + self._config.layer_norm_eps)
        rows *= self._values(f"{module}.LayerNorm.weight")
        rows += self._values(f"{module}.LayerNorm.bias")
        return rows

    def _values(self, name: str) -> Floats:
        return self._tensors[name].arrays["values"]


def _product(width: int, rows: int, *modules: str) -> Linear:
    parts = tuple(Projection(f"{name}.weight", rows, f"{name}.bias") for name in modules)
    return Linear(modules[0], Buffer("source", width), Buffer("target", rows * len(parts)), parts)


def _products(graph: Graph) -> list[Linear]:
    return [op for op in graph.ops if isinstance(op, Linear)]


def _gelu(x: Floats) -> Floats:
    """By tanh, which is many times faster than erf, and strays less than the rounding does."""
    gate: Floats = np.tanh(x * (np.float32(0.79788456) + np.float32(0.035677408) * x * x))
    gate += 1
    gate *= x
    gate *= 0.5
    return gate
