"""Reads a PEFT LoRA adapter as changes to a graph's tensors. It needs no PyTorch.

Every setting and tensor is understood here, or else the adapter is left to peft to merge.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from paddock.checkpoints import layout
from paddock.checkpoints.adapters.own_tokens import Rows, read_tokens
from paddock.checkpoints.adapters.settings import LoraSettings, NeedsMergeError, read_settings
from paddock.checkpoints.layout import AdapterSource
from paddock.checkpoints.reader import Checkpoint, TensorFiles
from paddock.checkpoints.rewrite import unwrapped_name
from paddock.checkpoints.weights import Tensor, graph_name, name_tensors
from paddock.engine.adapter import MAX_FUSED_RANK, Factors
from paddock.engine.architectures import build_graph
from paddock.engine.graph import Graph, Linear
from paddock.errors import CheckpointError

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_OTHER_SENSES = re.compile(
    r"(model\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|embed_(vision|audio))\."
)
_MATRICES_COMPARED = 4


@dataclass(frozen=True)
class Lora:
    factors: Mapping[str, Factors]  # by the name of the weight, and scaled
    embeddings: Rows  # of the tokens that it added or retrained
    head: Rows  # for the same tokens, with the head's factors applied


def read_lora(source: AdapterSource) -> Lora:
    """For a base that the native engine runs. Raises `NeedsMergeError`."""
    settings = read_settings(layout.read_object(source.folder / layout.ADAPTER_CONFIG_FILE))
    graph, own = map(build_graph, (layout.model_config(source.base), layout.model_config(source)))
    if graph.labels or graph != replace(own, pad_token_id=graph.pad_token_id):
        raise NeedsMergeError(
            "it is a classifier" if own.labels else "its config.json changes the model"
        )
    names = layout.list_folder(source.folder)
    if (weights := layout.find_adapter(names)) != layout.ADAPTER_FILES[0]:
        raise NeedsMergeError(f"only PyTorch reads {weights}")
    files = TensorFiles(source.folder, weights)
    pairs, others = defaultdict[str, dict[str, str]](dict), {}
    for saved in files:
        if _OTHER_SENSES.match(name := unwrapped_name(saved)):
            continue  # images and sound are not served
        if factor := _FACTOR.fullmatch(name):
            pairs[factor[1]][factor[2]] = saved
        else:
            others[graph_name(name)] = saved
    factors = _read_factors(files, pairs, settings, graph)
    embeddings, head = read_tokens(source, files, others, settings, graph)
    if changes := factors.get(name := graph.head.projections[0].weight):
        down, up = changes
        head = {id: row + up[id] @ down if id < len(up) else row for id, row in head.items()}
        missing = max(0, graph.vocabulary_size - len(up))
        factors[name] = down, np.pad(up[: graph.vocabulary_size], [(0, missing), (0, 0)])
    return Lora(factors, embeddings, head)


def _read_factors(
    files: TensorFiles, pairs: Mapping[str, Mapping[str, str]], settings: LoraSettings, graph: Graph
) -> dict[str, Factors]:
    ops = [op for op in graph.ops if isinstance(op, Linear) and not op.routing]
    shapes = {name: shape for op in ops for name, shape in op.weights()}
    factors = {}
    for module, pair in pairs.items():
        name = graph_name(f"{module}.weight")
        if name.removesuffix(".weight") in graph.unused:
            continue
        if name not in shapes or len(pair) != 2 or not settings.targets(module):
            raise NeedsMergeError(f"of its factors for {module:.100}")
        (rows, width), (rank, scale) = shapes[name], settings.rank_and_scale(module)
        if name == graph.head.projections[0].weight:
            rows = files.shape(pair["B"])[0]  # its vocabulary may have been resized
        if (files.shape(pair["A"]), files.shape(pair["B"])) != ((rank, width), (rows, rank)):
            raise NeedsMergeError(f"of the shape of its factors for {module:.100}")
        down, up = (files.read(pair[part]).astype(np.float32) for part in "AB")
        factors[name] = down, up * np.float32(scale)
    for name in shapes.keys() - factors.keys():
        if settings.targets(module := name.removesuffix(".weight")):
            raise NeedsMergeError(f"it has no factors for {module}")
    for op in ops:
        ranks = (len(factors[name][0]) for name in dict(op.weights()) if name in factors)
        if sum(ranks) > MAX_FUSED_RANK:
            raise NeedsMergeError(f"its ranks for {op.name} add up to more than {MAX_FUSED_RANK:,}")
    return factors


def is_merged_in(folder: Path, base: Path) -> bool | None:
    """Whether the whole weights beside an adapter have it in them, or are still those of `base`.

    None if they are neither, or cannot be compared.
    """

    def verdict(saved_down: str) -> bool | None:
        module = unwrapped_name(saved_down).removesuffix(".lora_A.weight")
        down, up = (files.read(saved_down.replace("lora_A", f"lora_{part}")) for part in "AB")
        own, before = (each[graph_name(f"{module}.weight")].read(slice(None)) for each in models)
        change = settings.rank_and_scale(module)[1] * (
            up.astype(np.float32) @ down.astype(np.float32)
        )
        from_base, from_merged = (
            np.linalg.norm(own.astype(np.float32) - each.astype(own.dtype))
            for each in (before, before + change)
        )
        if from_base == 0:
            return False
        return True if from_merged < from_base / 2 else None

    try:
        settings = LoraSettings.of(layout.read_object(folder / layout.ADAPTER_CONFIG_FILE))
        files = TensorFiles(folder, layout.ADAPTER_FILES[0])
        models = [name_tensors(Checkpoint(each)) for each in (folder, base)]
        downs = [name for name in files if name.endswith(".lora_A.weight")]
        verdicts = set(map(verdict, downs[:_MATRICES_COMPARED]))
        if verdicts == {False} and not _are_equal(*models):
            return None
    except (CheckpointError, KeyError, ValueError):
        return None
    return verdicts.pop() if len(verdicts) == 1 else None


def _are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    def is_same(name: str) -> bool:
        own, other = (each[name].read(slice(None)) for each in (first, second))
        return np.array_equal(own, other.astype(own.dtype))

    return all(map(is_same, first.keys() & second.keys()))
