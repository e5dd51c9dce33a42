"""How the native engine's matrices lose their bits: how many, in which basis, and to what."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from paddock.engine._kernels import BLOCK_DEPTH
from paddock.engine.encodings import Basis, encode_int4, round_up, widest_rotation
from paddock.engine.graph import Graph, Linear
from paddock.engine.tensors import EncodedTensor, Floats
from paddock.spec.quantization import Quantization

Bits = Literal[4, 8, 16]

_Q4_BITS = 4.4  # for each weight of the layers, on average; scales add a few hundredths

# A channel that was quiet on a little text may be loud on other text.
_QUIETEST_CHANNEL = 0.3
_NOISE_WORTH_GROUPS = 3

# Rotated weights are close to normal. These are Lloyd and Max's levels for that, scaled to int8.
LEVELS = np.array([-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127], np.int8)
LEVELS_PER_DEVIATION = 44
NEAREST = np.abs(np.arange(-127.75, 128, 0.5)[:, None] - LEVELS).argmin(axis=1).astype(np.uint8)
# The calibration text has about as many tokens as a matrix has columns, so trust it only so far.
DAMPING = 0.2
_COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class Profile:
    """How many bits a quantization gives a matrix, and how far the model may stray."""

    bits: Bits
    max_kl: float
    calibration_tokens: int

    def bits_by_matrix(self, graph: Graph) -> dict[str, Bits]:
        finer = _kept_at_8_bits(graph) if self.bits == 4 else set()
        matrices = (op for op in graph.ops if isinstance(op, Linear))
        return {
            op.name: 16 if op.stays_float else 8 if op.name in finer else self.bits
            for op in matrices
        }


def _kept_at_8_bits(graph: Graph) -> set[str]:
    """The bits above 4 go where errors cost most.

    With experts, that is first the few weights that every token meets. Then come the outermost
    layers, and attention's inputs.
    """
    layers = [
        [op for op in layer if isinstance(op, Linear) and not op.stays_float]
        for layer in graph.layers
    ]
    matrices = [op for layer in layers for op in layer]
    has_experts = any(op.routing for op in matrices)
    shared = [op for op in matrices if has_experts and not op.routing]
    spare = sum(op.size for op in matrices) * (_Q4_BITS - 4) / 4
    kept = {graph.head.name} if graph.labels else set()
    for op in [*shared, *layers[0], *layers[-1], *(layer[0] for layer in layers)]:
        if op.name not in kept and op.size <= spare:
            kept.add(op.name)
            spare -= op.size
    return kept


PROFILES: dict[Quantization, Profile] = {
    "q8": Profile(bits=8, max_kl=0.02, calibration_tokens=192),
    "q4": Profile(bits=4, max_kl=0.3, calibration_tokens=2048),
    "bf16": Profile(bits=16, max_kl=0.005, calibration_tokens=1),
}


def choose_basis(sources: Floats, weights: Floats | None) -> Basis:
    """The one in which a matrix and `sources`, rows that it multiplies, lose least to rounding.

    Rotation spreads rounding noise evenly, so it grows with the product of a source's length and
    a weight row's. That product is least when each channel is equally loud in both. Without
    `weights` the channels stay as they are, as they must where each expert has its own.
    """
    depth = round_up(sources.shape[1], BLOCK_DEPTH)
    scales = np.ones(sources.shape[1], np.float32)
    if weights is not None:
        scales = (_loudness(weights) / _loudness(sources)) ** 0.25
    basis = Basis(scales, rotation=widest_rotation(depth), scale_group=depth)
    # One step for a whole source is the fastest. Use one a block where that is much noisier.
    peaks = np.abs(basis.sources(sources)).reshape(len(sources), -1, BLOCK_DEPTH).max(axis=2)
    noise = np.square(peaks, dtype=np.float64) + 1e-60
    if np.mean(noise.max(axis=1) / noise.mean(axis=1)) > _NOISE_WORTH_GROUPS:
        return dataclasses.replace(basis, scale_group=BLOCK_DEPTH)
    return basis


def unit_rows(rows: Floats) -> Floats:
    """A text's first token can be a thousand times the size of the rest, and must not rule."""
    scaled: Floats = rows / (np.abs(rows).max(axis=1, keepdims=True) + 1e-30)
    scaled /= np.sqrt(np.vecdot(scaled, scaled))[:, None] + 1e-30
    return scaled


def _loudness(rows: Floats) -> Floats:
    sample = unit_rows(rows[:: max(1, len(rows) // 512)])
    energy: Floats = np.square(sample).mean(axis=0) + 1e-30
    energy += _QUIETEST_CHANNEL * np.median(energy) + 1e-3 * energy.mean()
    return energy


class Rounder:
    """Rounds to 4 bits, making up for each error with the weights not yet rounded (GPTQ).

    `sources` are rows that the matrix was seen to multiply.
    """

    def __init__(self, basis: Basis, sources: Floats) -> None:
        self._basis = basis
        self._feedback = _feedback(basis.sources(sources))

    def encode(self, fused: Floats) -> EncodedTensor:
        weights = self._basis.weights(fused)
        deviations = np.sqrt(np.vecdot(weights, weights) / weights.shape[1])
        scales = np.maximum(deviations, 1e-30) / np.float32(LEVELS_PER_DEVIATION)
        weights /= scales[:, None]
        indices = _round(np.ascontiguousarray(weights.T), self._feedback)
        return encode_int4(np.ascontiguousarray(indices.T), LEVELS, scales, self._basis)


def _feedback(sources: Floats) -> Floats:
    """Entry [i, j], for j > i, is how much of column j's error column i can make up for."""
    sources = unit_rows(sources)
    moments = sources.T @ sources
    moments[np.diag_indices_from(moments)] += DAMPING * moments.diagonal().mean() + 1e-20
    factor: Floats = np.linalg.cholesky(moments, upper=True)
    factor /= factor.diagonal().copy()[:, None]
    return factor


def _round(columns: Floats, feedback: Floats) -> NDArray[np.uint8]:
    """From the last column to the first. Each is replaced by its error once it is rounded."""
    indices, levels = np.empty(columns.shape, np.uint8), LEVELS.astype(np.float32)
    for end in range(len(columns), 0, -_COLUMNS_AT_ONCE):
        start = end - _COLUMNS_AT_ONCE
        wanted = columns[start:end] + feedback[start:end, end:] @ columns[end:]
        for i in reversed(range(start, end)):
            column = wanted[i - start] + feedback[i, i + 1 : end] @ columns[i + 1 : end]
            indices[i] = NEAREST.take((2 * column + 256).astype(np.intp), mode="clip")
            columns[i] -= levels.take(indices[i])
    return indices
