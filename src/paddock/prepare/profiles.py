"""How each quantization profile encodes a matrix, and how far it may stray."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddock.engine._kernels import BLOCK_DEPTH
from paddock.engine.encodings import encode_bf16, encode_int8, rotate, round_up
from paddock.engine.tensors import EncodedTensor, Floats
from paddock.spec.preparation import Quantization

Encode = Callable[[NDArray[Any]], EncodedTensor]

_MAX_ROTATION = int(os.environ.get("ROT", 64))
_NOISE_WORTH_GROUPS = float(os.environ.get("NOISE", 3))


@dataclass(frozen=True)
class Profile:
    max_kl: float
    calibration_length: int  # tokens from each calibration text
    # Takes the rows that a matrix was seen to multiply, and returns how to encode its rows.
    plan: Callable[[Floats], Encode]


def _plan_int8(sources: Floats) -> Encode:
    """One scale for a token's whole row is the fastest. Use one a block where that is noisy."""
    depth = round_up(sources.shape[1], BLOCK_DEPTH)
    rotation = min(depth & -depth, _MAX_ROTATION)
    peaks = np.abs(rotate(sources, rotation)).reshape(len(sources), -1, BLOCK_DEPTH).max(axis=2)
    # Rounding noise goes with the square of the scale.
    noise = np.square(peaks, dtype=np.float64) + 1e-60
    is_noisy = np.mean(noise.max(axis=1) / noise.mean(axis=1)) > _NOISE_WORTH_GROUPS
    scale_group = BLOCK_DEPTH if is_noisy else depth
    return lambda rows: encode_int8(rows, rotation=rotation, scale_group=scale_group)


PROFILES: dict[Quantization, Profile] = {
    "q8": Profile(max_kl=0.02, calibration_length=48, plan=_plan_int8),
    "bf16": Profile(max_kl=0.005, calibration_length=1, plan=lambda _: encode_bf16),
}
