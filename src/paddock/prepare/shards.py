"""PyTorch tensors out of a checkpoint and into an artifact, a few at a time."""

import torch
from safetensors import safe_open
from safetensors.torch import save

from paddock.artifacts.writer import ArtifactWriter
from paddock.prepare import layout
from paddock.prepare.checkpoint import Checkpoint, not_finite

_SHARD_BYTES = 2**29


def read_tensor(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    with safe_open(checkpoint.path(name), framework="pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    if tensor.is_floating_point() and not tensor.isfinite().all():
        raise not_finite(name)
    return tensor


class ShardWriter:
    def __init__(self, writer: ArtifactWriter) -> None:
        self._writer = writer
        self._held: dict[str, torch.Tensor] = {}
        self._weight_map: dict[str, str] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if sum(each.nbytes for each in self._held.values()) >= _SHARD_BYTES:
            self._flush()
        self._held[name] = tensor.contiguous()

    def finish(self) -> None:
        self._flush()
        self._writer.add_file(layout.INDEX_FILE, layout.encode_index(self._weight_map))

    def _flush(self) -> None:
        name = layout.shard_name(1 + len(set(self._weight_map.values())))
        self._writer.add_file(name, save(self._held, metadata={"format": "pt"}))
        self._weight_map |= dict.fromkeys(self._held, name)
        self._held = {}
