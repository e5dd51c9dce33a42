"""A checkpoint's tensors under the names that a graph uses, and checked against it.

transformers saves a family in the form that it was published in, and trainers that write the
model's own state save it in another. Experts may be one stack or a tensor each, and gpt-oss's
are in MXFP4.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddock.checkpoints.reader import Checkpoint, not_finite
from paddock.checkpoints.rewrite import unwrapped_name
from paddock.engine.encodings import fuse
from paddock.engine.graph import Graph, Linear
from paddock.engine.tensors import Floats
from paddock.errors import CheckpointError

_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(model\.language_model|language_model\.model)\.", "model."),
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.router\.layer\.", ".router."),
        (r"\.w1\.weight$", ".gate_proj.weight"),
        (r"\.w2\.weight$", ".down_proj.weight"),
        (r"\.w3\.weight$", ".up_proj.weight"),
    )
]
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(0|[1-9]\d{0,8})\.(gate|up|down)_proj\.weight")
_STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}

_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)  # a byte's low half first
_MXFP4_BLOCK_BYTES = 16

_WHOLE = slice(None)


@dataclass(frozen=True)
class Tensor:
    saved_as: str  # for messages
    shape: tuple[int, ...]
    read: Callable[[slice], NDArray[Any]]  # a part of its first axis


class Weights:
    """Making one checks every shape, so that a wrong one fails before any work is done."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph) -> None:
        self.graph = graph
        self._tensors = tensors = name_tensors(checkpoint)
        table, head = graph.embeddings[0].table, graph.head.projections[0].weight
        if graph.ties_head and (either := tensors.get(table) or tensors.get(head)):
            tensors.setdefault(table, either)
            tensors.setdefault(head, either)
        elif head not in tensors and not (graph.labels or graph.ties_head):
            raise CheckpointError(
                f"The checkpoint has no {head}, and its config.json does not tie it to the "
                'embeddings. Save the model with its head, or set "tie_word_embeddings": true.'
            )
        shapes = dict(graph.tensor_shapes())
        for name, expected in shapes.items():
            if name not in tensors:
                raise checkpoint.lacks(name)
            if (tensor := tensors[name]).shape != expected:
                raise CheckpointError(
                    f"Tensor {tensor.saved_as} has the shape {list(tensor.shape)}, and config.json "
                    f"calls for {list(expected)}. Use the config.json that was saved with these "
                    "weights."
                )
        used_modules = ("model.layers.", *(name.rpartition(".")[0] + "." for name in shapes))
        for name in tensors.keys() - shapes.keys():
            is_harmless = "rotary" in name or name.rpartition(".")[0] in graph.unused
            if name.startswith(used_modules) and not is_harmless:
                raise CheckpointError(
                    f"The checkpoint has the tensor {tensors[name].saved_as!r:.200}, which the "
                    "model in config.json would ignore. Use the config.json that was saved with "
                    "these weights."
                )
        counted = (
            shape for name, shape in shapes.items() if not (graph.ties_head and name == head)
        )
        self.parameters = sum(map(math.prod, counted))

    def stored(self, name: str, rows: slice = _WHOLE) -> NDArray[Any]:
        return self._tensors[name].read(rows)

    def floats(self, name: str, rows: slice = _WHOLE) -> Floats:
        return self.stored(name, rows).astype(np.float32, copy=False)

    def fused(self, op: Linear, expert: int = 0) -> Floats:
        """The op's matrix, or one of its stack, with its rows in the kernels' order."""
        stored = {
            name: self.floats(name, slice(expert, expert + 1))[0]
            if op.routing
            else self.floats(name)
            for name in {part.weight for part in op.projections}
        }
        matrices = (
            stored[part.weight].T if part.is_transposed else stored[part.weight]
            for part in op.projections
        )
        parts = [
            part.share.of(matrix) for part, matrix in zip(op.projections, matrices, strict=True)
        ]
        return np.ascontiguousarray(fuse(op, parts))


def graph_name(saved: str) -> str:
    name = unwrapped_name(saved)
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name


def name_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for saved in checkpoint:
        tensor = Tensor(saved, checkpoint.shape(saved), partial(checkpoint.read, saved))
        _add(tensors, graph_name(saved), tensor)
    _stack_experts(tensors)
    for name in [name for name in tensors if name.endswith("_proj_blocks")]:
        name = name.removesuffix("_blocks")
        if scales := tensors.pop(f"{name}_scales", None):
            _add(tensors, name, _mxfp4(checkpoint, tensors.pop(f"{name}_blocks"), scales))
    return tensors


def _add(tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    if name in tensors:
        raise CheckpointError(
            f"The checkpoint holds one tensor twice, as {tensors[name].saved_as!r:.200} and as "
            f"{tensor.saved_as!r:.200}. Save the model again, into an empty folder."
        )
    tensors[name] = tensor


def _stack_experts(tensors: dict[str, Tensor]) -> None:
    found = defaultdict[str, dict[tuple[int, str], Tensor]](dict)
    for name in list(tensors):
        if match := _ONE_EXPERT.fullmatch(name):
            found[match[1]][int(match[2]), match[3]] = tensors.pop(name)
    for module, parts in found.items():
        count, example = 1 + max(parts)[0], next(iter(parts.values())).saved_as
        shapes = {(role == "down", part.shape) for (_, role), part in parts.items()}
        if (
            len(parts) != 3 * count
            or len(shapes) != 2
            or {len(shape) for _, shape in shapes} != {2}
        ):
            raise CheckpointError(
                f"Some of the experts beside {example!r:.200} are missing or differ in shape. "
                "Download or save the whole model again."
            )
        for stack, roles in _STACKS.items():
            experts = [[parts[index, role] for role in roles] for index in range(count)]
            first = experts[0][0]
            shape = count, len(roles) * first.shape[0], first.shape[1]
            stacked = Tensor(first.saved_as, shape, partial(_read_stack, experts))
            _add(tensors, f"{module}.{stack}", stacked)


def _read_stack(experts: list[list[Tensor]], some: slice) -> NDArray[Any]:
    return np.stack([np.concatenate([part.read(_WHOLE) for part in own]) for own in experts[some]])


def _mxfp4(checkpoint: Checkpoint, blocks: Tensor, scales: Tensor) -> Tensor:
    """Blocks of 32 four-bit floats, each with a power of two, as [expert, output, block]."""
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MXFP4_BLOCK_BYTES):
        raise CheckpointError(
            f"The tensors {blocks.saved_as!r:.200} and {scales.saved_as!r:.200} are not the two "
            "parts of an MXFP4 matrix. Download the model again."
        )
    experts, outputs, groups = scales.shape

    def read(some: slice) -> Floats:
        exponents = checkpoint.read_bytes(scales.saved_as, some)
        values: Floats = _FP4_PAIRS.take(checkpoint.read_bytes(blocks.saved_as, some), axis=0)
        values *= exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[..., None, None]
        if not np.isfinite(values).all():
            raise not_finite(scales.saved_as)
        return values.reshape(len(values), outputs, -1).transpose(0, 2, 1)

    return Tensor(blocks.saved_as, (experts, groups * 2 * _MXFP4_BLOCK_BYTES, outputs), read)
