import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Bytes: TypeAlias = NDArray[np.uint8]

PAGE_TOKENS: int
PANEL_COLUMNS: int
BLOCK_DEPTH: int
MAX_HEAD_DIM: int
MAX_GROUP_HEADS: int

class Encoding(enum.Enum):
    INT4 = 4
    INT8 = 8
    BF16 = 16
    F32 = 32

class Output(enum.Enum):
    STORE = 0
    ADD = 1
    SWIGLU = 2

class Op: ...

class Executor:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def run(
        self, ops: Sequence[Op], segments: Sequence[tuple[int, int, int, Sequence[int]]]
    ) -> None: ...

def head_page_bytes(head_dim: int, /) -> int: ...
def instruction_sets() -> list[str]: ...
def top_k(values: _Floats, k: int, /) -> NDArray[np.int32]: ...
def linear(
    source: _Floats,
    target: _Floats,
    output: Output,
    width: int,
    norm: _Floats | None,
    norm_epsilon: float,
    encoding: Encoding,
    weights: _Bytes,
    bias: _Floats | None,
    scales: _Floats | None,
    source_scales: _Floats | None,
    levels: _Bytes | None,
    rotation: int,
    scale_group: int,
) -> Op: ...
def store_kv(
    qkv: _Floats,
    cache: _Bytes,
    heads: int,
    head_dim: int,
    rotary: _Floats,
    query_norm: _Floats | None,
    key_norm: _Floats | None,
    norm_epsilon: float,
) -> Op: ...
def attend(
    qkv: _Floats,
    cache: _Bytes,
    heads: int,
    head_dim: int,
    target: _Floats,
    window: int,
    scale: float,
) -> Op: ...
def keep_outputs(buffers: Sequence[_Floats]) -> Op: ...
