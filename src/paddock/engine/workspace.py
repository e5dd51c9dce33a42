"""Binds a graph's operations to weights, buffers and kernels."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from paddock.engine import _kernels
from paddock.engine.encodings import fuse, round_up
from paddock.engine.graph import HIDDEN, Attention, Graph, Layer, Linear
from paddock.engine.memory import aligned_zeros
from paddock.engine.tensors import EncodedTensor, Floats

Tensors = Mapping[str, EncodedTensor]

_ENCODINGS = {f"{encoding.name.lower()}_panels": encoding for encoding in _kernels.Encoding}


class Workspace:
    """The buffers of a step of up to `rows` tokens, at positions below `positions`."""

    def __init__(self, graph: Graph, rows: int, positions: int) -> None:
        self._config = graph.config
        self._rows = rows
        self._rotary = graph.config.rope.table(graph.config.head_dim, positions)
        self._buffers: dict[tuple[str, int], Floats] = {}
        self.hidden = self.buffer(HIDDEN, graph.config.hidden_size)[:, : graph.config.hidden_size]

    def buffer(self, name: str, width: int) -> Floats:
        """Wider than asked: the kernels store whole panels."""
        stride = round_up(width, _kernels.PANEL_COLUMNS)
        # An odd number of cache lines spreads a column's rows over the cache's sets.
        stride += 16
        if (name, stride) not in self._buffers:
            self._buffers[name, stride] = aligned_zeros((self._rows, stride), np.float32)
        return self._buffers[name, stride]

    def bind_layer(
        self, layer: Layer, tensors: Tensors, cache: NDArray[np.uint8], *, is_last: bool = False
    ) -> list[_kernels.Op]:
        bound: list[_kernels.Op] = []
        for op in layer:
            if isinstance(op, Linear):
                bound.append(self.bind_linear(op, tensors))
            else:
                bound += self._bind_attention(op, tensors, cache, is_last)
        return bound

    def bind_linear(self, op: Linear, tensors: Tensors) -> _kernels.Op:
        matrix = tensors[op.name]
        bias = None
        if any(part.has_bias for part in op.projections):
            bias = fuse(op, [tensors[part.bias].arrays["values"] for part in op.projections])
        return _kernels.linear(
            source=self.buffer(op.source, op.width),
            target=self.buffer(op.target, op.target_width),
            output=_kernels.Output[op.output.upper()],
            width=op.width,
            norm=_vector(tensors, op.norm),
            norm_epsilon=self._config.rms_norm_eps,
            encoding=_ENCODINGS[matrix.encoding],
            weights=matrix.arrays["panels"],
            bias=bias,
            scales=matrix.arrays.get("scales"),
            source_scales=matrix.arrays.get("source_scales"),
            levels=matrix.arrays.get("levels"),
            rotation=matrix.options.get("rotation", 0),
            scale_group=matrix.options.get("scale_group", 0),
        )

    def _bind_attention(
        self, op: Attention, tensors: Tensors, cache: NDArray[np.uint8], is_last: bool
    ) -> Sequence[_kernels.Op]:
        config = self._config
        heads, head_dim = config.num_attention_heads, config.head_dim
        qkv = self.buffer(op.source, (heads + 2 * config.num_key_value_heads) * head_dim)
        norms = _vector(tensors, op.query_norm), _vector(tensors, op.key_norm)
        store = _kernels.store_kv(
            qkv, cache, heads, head_dim, self._rotary, *norms, config.rms_norm_eps
        )
        target = self.buffer(op.target, heads * head_dim)
        window = op.window or len(self._rotary)
        attend = _kernels.attend(qkv, cache, heads, head_dim, target, window, head_dim**-0.5)
        if not is_last:
            return store, attend
        # Past its keys and values, the last layer matters only where logits are wanted.
        return store, _kernels.keep_outputs([self.buffer(HIDDEN, config.hidden_size), qkv]), attend


def _vector(tensors: Tensors, name: str | None) -> Floats | None:
    return tensors[name].arrays["values"] if name else None
