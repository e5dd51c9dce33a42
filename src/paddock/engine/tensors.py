"""A tensor in the form that the kernels read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class EncodedTensor:
    """`encoding` says how `arrays` stand for a tensor of `shape`."""

    encoding: str
    shape: tuple[int, ...]
    arrays: Mapping[str, NDArray[Any]]  # C-contiguous uint8, uint16, uint32 or float32
    options: Mapping[str, int] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


Tensors = Mapping[str, EncodedTensor]


def widen_bf16(bits: NDArray[np.uint16]) -> Floats:
    """A bf16 is the upper half of a float."""
    return (bits.astype(np.uint32) << 16).view(np.float32)
