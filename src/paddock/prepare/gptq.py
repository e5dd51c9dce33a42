"""Rounds weights to 4 bits, making up for each error with the weights not yet rounded (GPTQ)."""

import numpy as np
from numpy.typing import NDArray

from paddock.engine.encodings import Basis, encode_int4
from paddock.engine.tensors import EncodedTensor, Floats
from paddock.prepare.basis import unit_rows

# Rotated weights are close to normal. These are Lloyd and Max's levels for that, scaled to int8.
_LEVELS = np.array(
    [-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127], np.int8
)
_LEVELS_PER_DEVIATION = 44
_NEAREST = np.abs(np.arange(-127.75, 128, 0.5)[:, None] - _LEVELS).argmin(axis=1).astype(np.uint8)
# The calibration text has about as many tokens as a matrix has columns, so trust it only so far.
_DAMPING = 0.2
_COLUMNS_AT_ONCE = 64


class Rounder:
    """`sources` are rows that the matrix was seen to multiply."""

    def __init__(self, basis: Basis, sources: Floats) -> None:
        self._basis = basis
        self._feedback = _feedback(basis.sources(sources))

    def encode(self, fused: Floats) -> EncodedTensor:
        weights = self._basis.weights(fused)
        deviations = np.sqrt(np.vecdot(weights, weights) / weights.shape[1])
        scales = np.maximum(deviations, 1e-30) / np.float32(_LEVELS_PER_DEVIATION)
        weights /= scales[:, None]
        indices = _round(np.ascontiguousarray(weights.T), self._feedback)
        return encode_int4(np.ascontiguousarray(indices.T), _LEVELS, scales, self._basis)


def _feedback(sources: Floats) -> Floats:
    """Entry [i, j], for j > i, is how much of column j's error column i can make up for."""
    sources = unit_rows(sources)
    moments = sources.T @ sources
    moments[np.diag_indices_from(moments)] += _DAMPING * moments.diagonal().mean() + 1e-20
    factor: Floats = np.linalg.cholesky(moments, upper=True)
    factor /= factor.diagonal().copy()[:, None]
    return factor


def _round(columns: Floats, feedback: Floats) -> NDArray[np.uint8]:
    """From the last column to the first. Each is replaced by its error once it is rounded."""
    indices, levels = np.empty(columns.shape, np.uint8), _LEVELS.astype(np.float32)
    for end in range(len(columns), 0, -_COLUMNS_AT_ONCE):
        start = end - _COLUMNS_AT_ONCE
        wanted = columns[start:end] + feedback[start:end, end:] @ columns[end:]
        for i in reversed(range(start, end)):
            column = wanted[i - start] + feedback[i, i + 1 : end] @ columns[i + 1 : end]
            indices[i] = _NEAREST.take((2 * column + 256).astype(np.intp), mode="clip")
            columns[i] -= levels.take(indices[i])
    return indices
