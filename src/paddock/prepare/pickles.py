"""Converts pytorch_model*.bin to safetensors, a shard at a time."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from paddock.errors import CheckpointError
from paddock.prepare import layout
from paddock.spec.preparation import Progress, ReportProgress

_MOST_COPIES = 8  # of one tensor, under tied names


def convert_shards(shards: Sequence[Path], out: Path, progress: ReportProgress) -> None:
    total, done = sum(shard.stat().st_size for shard in shards), 0
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        progress(Progress(task="convert", done=done, total=total, unit="bytes"))
        name = layout.shard_name(number)
        tensors = _unshared(read_pickle(shard))
        save_file(tensors, out / name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
        done += shard.stat().st_size
    (out / layout.INDEX_FILE).write_bytes(layout.encode_index(weight_map))
    progress(Progress(task="convert", done=total, total=total, unit="bytes"))


def read_pickle(path: Path) -> dict[str, torch.Tensor]:
    """Weights-only loading builds tensors and plain containers, and calls nothing else."""
    layout.check_present(path)
    try:
        # Files from before PyTorch 1.6 are no archives, and cannot be mapped.
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} holds more than tensors, or is damaged. Reading the rest could run code, so "
            "it is refused. If you trust it, load it yourself and call `save_pretrained()`."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(
            f"{path} is cut short or damaged ({type(error).__name__}). Download or copy it again."
        ) from error
    items = loaded.items() if isinstance(loaded, dict) else ()
    tensors = {k: v for k, v in items if isinstance(k, str) and isinstance(v, torch.Tensor)}
    if not tensors:
        raise CheckpointError(
            f"{path} is not a table of named tensors. Save the model with `save_pretrained()`."
        )
    if any(each.layout != torch.strided for each in tensors.values()):
        raise CheckpointError(f"{path} has a sparse tensor. Call `to_dense()` and save it again.")
    # Views can claim any size over a few bytes, and would be written out in full.
    if sum(each.nbytes for each in tensors.values()) > _MOST_COPIES * path.stat().st_size + 2**26:
        raise CheckpointError(f"{path} has tensors far larger than its data. Save it again.")
    return tensors


def _unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Safetensors takes no two tensors that share memory, as tied embeddings do."""
    seen: set[int] = set()
    separate = {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = (tensor.clone() if storage in seen else tensor).detach().contiguous()
        seen.add(storage)
    return separate
