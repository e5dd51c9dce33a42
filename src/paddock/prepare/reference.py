"""Runs a graph in plain float32, an op at a time. It shares no arithmetic with the kernels."""

from collections.abc import Mapping

import numpy as np

from paddock.engine.config import ModelConfig
from paddock.engine.graph import HIDDEN, Attention, Linear, Op
from paddock.engine.tensors import Floats

FloatWeights = Mapping[str, Floats]


class Reference:
    """Carries texts of one length, as `embedded[text, position]`, through the model."""

    def __init__(self, config: ModelConfig, embedded: Floats) -> None:
        self._config = config
        self._texts, self._length, _ = embedded.shape
        self._rotary = config.rope.table(config.head_dim, self._length)
        self._buffers = {HIDDEN: embedded.reshape(-1, config.hidden_size).copy()}

    def apply(self, op: Op, weights: FloatWeights) -> None:
        if isinstance(op, Attention):
            self._buffers[op.target] = self._attend(op, weights)
        elif op.output == "add":
            self._buffers[op.target] += self.project(op, weights)
        else:
            self._buffers[op.target] = self.project(op, weights)

    def source(self, op: Linear, weights: FloatWeights) -> Floats:
        """What the op's matrix multiplies, a row for each token."""
        return self._norm(self._buffers[op.source], op.norm, weights)

    def project(self, op: Linear, weights: FloatWeights) -> Floats:
        source, results = self.source(op, weights), []
        for part in op.projections:
            results.append(source @ weights[part.weight].T)
            if part.has_bias:
                results[-1] += weights[part.bias]
        if op.output != "swiglu":
            return np.hstack(results) if len(results) > 1 else results[0]
        gate, up = results
        up *= gate
        np.exp(np.negative(gate, out=gate), out=gate)
        gate += 1
        up /= gate
        return up

    def _attend(self, op: Attention, weights: FloatWeights) -> Floats:
        config, length = self._config, self._length
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        group = heads // kv_heads
        qkv = self._buffers[op.source].reshape(self._texts, length, -1, config.head_dim)
        queries, keys, values = np.split(qkv.swapaxes(1, 2), [heads, heads + kv_heads], axis=1)
        queries = self._rotate(self._norm(queries, op.query_norm, weights)) * config.head_dim**-0.5
        keys = self._rotate(self._norm(keys, op.key_norm, weights))
        distance = np.arange(length)[:, None] - np.arange(length)
        visible = (distance >= 0) & (distance < (op.window or length))
        mask = np.where(visible, np.float32(0), np.float32(-np.inf))
        result = np.empty((self._texts, length, heads, config.head_dim), np.float32)
        for text, head in np.ndindex(self._texts, heads):
            scores = queries[text, head] @ keys[text, head // group].T
            scores += mask
            scores -= scores.max(axis=1, keepdims=True)
            np.exp(scores, out=scores)
            weighted = scores @ values[text, head // group]
            result[text, :, head] = weighted / scores.sum(axis=1, keepdims=True)
        return result.reshape(self._texts * length, -1)

    def _rotate(self, heads: Floats) -> Floats:
        (first, second), (cos, sin) = np.split(heads, 2, -1), np.split(self._rotary, 2, -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def _norm(self, rows: Floats, name: str | None, weights: FloatWeights) -> Floats:
        if name is None:
            return rows
        mean_square = np.vecdot(rows, rows)[..., None] / rows.shape[-1]
        normed: Floats = rows / np.sqrt(mean_square + self._config.rms_norm_eps)
        normed *= weights[name]
        return normed
