"""Turns float weights into the panels that the kernels read. csrc/layout.h has the layout."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddock.engine._kernels import BLOCK_DEPTH, PANEL_COLUMNS, STRIP_COLUMNS
from paddock.engine.graph import Linear, Norm
from paddock.engine.memory import aligned_empty
from paddock.engine.tensors import EncodedTensor, Floats, Tensors

# Rows are encoded a few at a time, so that the temporaries stay in the processor's cache.
_ROWS_AT_ONCE = 4 * PANEL_COLUMNS
_MAX_ROTATION = 512


@dataclass(frozen=True)
class Basis:
    """The kernels scale and rotate a source before rounding it. The weights undo both."""

    source_scales: Floats
    rotation: int
    scale_group: int  # rotated values that are rounded with one step

    def sources(self, rows: Floats) -> Floats:
        return _rotate(rows * self.source_scales, self.rotation)

    def weights(self, rows: NDArray[Any]) -> Floats:
        return _rotate(rows * (1 / self.rotation / self.source_scales), self.rotation)

    def tensor(
        self, encoding: str, shape: tuple[int, ...], **arrays: NDArray[Any]
    ) -> EncodedTensor:
        options = {"rotation": self.rotation, "scale_group": self.scale_group}
        return EncodedTensor(
            encoding, shape, arrays | {"source_scales": self.source_scales}, options
        )


def widest_rotation(depth: int) -> int:
    """The largest power of two that divides `depth`, within reason."""
    return min(depth & -depth, _MAX_ROTATION)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def fuse(op: Linear, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The rows of an op's projections (or of their biases) in the kernels' order, padded."""
    if not op.activation:
        return _pad(np.concatenate(parts) if parts[1:] else parts[0], 0, PANEL_COLUMNS)
    half, trailing = PANEL_COLUMNS // 2, parts[0].shape[1:]
    halves = [_pad(part, 0, half).reshape(-1, half, *trailing) for part in parts]
    return np.concatenate(halves, axis=1).reshape(-1, *trailing)


def fused_bias(op: Linear, tensors: Tensors, experts: range) -> Floats | None:
    biases = [(p.share, tensors[p.bias].arrays["values"]) for p in op.projections if p.bias]
    if not biases:
        return None
    by_expert = ([share.of(np.atleast_2d(bias)[i]) for share, bias in biases] for i in experts)
    return np.concatenate([fuse(op, parts) for parts in by_expert])


def norm_weights(norm: Norm | None, tensors: Tensors) -> Floats | None:
    if norm is None:
        return None
    if norm.weight is None:
        return np.ones(norm.size, np.float32)
    weights: Floats = tensors[norm.weight].arrays["values"]
    return weights + np.float32(norm.offset) if norm.offset else weights


def normed(rows: Floats, norm: Norm | None, weights: Floats | None) -> Floats:
    if norm is None or weights is None:
        return rows
    sizes = np.sqrt(np.vecdot(rows, rows) / rows.shape[1] + np.float32(norm.epsilon))
    result: Floats = rows / sizes[:, None] * weights
    return result


def encode_vector(vector: NDArray[Any]) -> EncodedTensor:
    return EncodedTensor("f32", vector.shape, {"values": vector.astype(np.float32)})


def encode_embedding(table: NDArray[Any]) -> EncodedTensor:
    return EncodedTensor("bf16", table.shape, {"values": _to_bf16(table)})


def encode_f32(fused: Floats) -> EncodedTensor:
    rows = _pad(fused, 1, BLOCK_DEPTH)
    return EncodedTensor("f32_panels", fused.shape, {"panels": _to_panels(rows)})


def encode_bf16(fused: NDArray[Any]) -> EncodedTensor:
    rows = _pad(_to_bf16(fused), 1, BLOCK_DEPTH)
    return EncodedTensor("bf16_panels", fused.shape, {"panels": _to_panels(rows)})


def encode_int8(fused: NDArray[Any], basis: Basis) -> EncodedTensor:
    """A scale a row, and stored plus 128 as x86's dot product wants them."""
    rounded = np.empty((len(fused), round_up(fused.shape[1], BLOCK_DEPTH)), np.uint8)
    scales = np.empty(len(fused), np.float32)
    for start in range(0, len(fused), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        rows = basis.weights(fused[some])
        scales[some] = np.maximum(np.abs(rows).max(axis=1), 1e-30) / 127
        rows *= 1 / scales[some, None]
        rows += 128.5
        rounded[some] = rows
    return basis.tensor("int8_panels", fused.shape, panels=_to_panels(rounded), scales=scales)


def encode_int4(
    indices: NDArray[np.uint8], levels: NDArray[np.int8], scales: Floats, basis: Basis
) -> EncodedTensor:
    """Each weight, in the basis, is its row's scale times the level at its index."""
    halves = indices.reshape(len(indices), -1, 2, 4)
    packed = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(indices), -1)
    return basis.tensor(
        "int4_panels",
        (len(indices), len(basis.source_scales)),
        panels=_to_panels(packed),
        scales=scales,
        levels=levels.view(np.uint8) ^ 128,
    )


def encode_strips(rows: Floats) -> NDArray[np.uint16]:
    pairs = _to_bf16(rows).reshape(-1, STRIP_COLUMNS, rows.shape[1] // 2, 2).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(pairs).reshape(len(pairs), -1, 2 * STRIP_COLUMNS)


def join_panels(slices: Sequence[EncodedTensor]) -> EncodedTensor:
    """One matrix from slices of its rows that were encoded alike."""
    if len(slices) == 1:
        return slices[0]
    first, arrays = slices[0], dict(slices[0].arrays)
    for role in filter(arrays.__contains__, ("panels", "scales")):
        parts = [each.arrays[role] for each in slices]
        joined = aligned_empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype.type)
        arrays[role] = np.concatenate(parts, out=joined)
    shape = (sum(each.shape[0] for each in slices), *first.shape[1:])
    return EncodedTensor(first.encoding, shape, arrays, first.options)


def _rotate(rows: Floats, rotation: int) -> Floats:
    """Pads to whole blocks, and applies a Hadamard transform to each run of `rotation` values."""
    padded = _pad(rows, 1, BLOCK_DEPTH)
    rotated: Floats = padded.reshape(-1, BLOCK_DEPTH) @ hadamard(BLOCK_DEPTH)
    if rotation > BLOCK_DEPTH:
        blocks = rotation // BLOCK_DEPTH
        rotated = hadamard(blocks) @ rotated.reshape(-1, blocks, BLOCK_DEPTH)
    return rotated.reshape(padded.shape)


def _to_bf16(values: NDArray[Any]) -> NDArray[np.uint16]:
    import ml_dtypes  # slow to load, and no replica needs it

    return values.astype(ml_dtypes.bfloat16, copy=False).view(np.uint16)


def _to_panels(rows: NDArray[Any]) -> NDArray[np.uint8]:
    cells = np.ascontiguousarray(rows).view(np.uint32)
    panels = cells.reshape(-1, PANEL_COLUMNS, cells.shape[1]).transpose(0, 2, 1)
    aligned = aligned_empty(panels.shape, np.uint32)
    aligned[:] = panels
    return aligned.view(np.uint8)


def _pad(array: NDArray[Any], axis: int, step: int) -> NDArray[Any]:
    missing = -array.shape[axis] % step
    widths = [(0, missing if each == axis else 0) for each in range(array.ndim)]
    return np.pad(array, widths) if missing else array


@functools.cache
def hadamard(size: int) -> Floats:
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1).astype(np.float32)
