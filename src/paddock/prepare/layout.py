"""What a checkpoint's file names and JSON files say, for a folder and a Hub repository alike."""

import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from paddock.artifacts.manifest import CONFIG_FILE, MANIFEST_FILE
from paddock.errors import CheckpointError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_JSON_BYTES = 32 * 2**20
_LFS_POINTER = b"version https://git-lfs"


def find_weights(model: str, names: Collection[str]) -> str:
    """`SINGLE_FILE` or `INDEX_FILE`, in transformers' order. Otherwise says what `names` are."""
    if CONFIG_FILE in names:
        for name in (SINGLE_FILE, INDEX_FILE):
            if name in names:
                return name
    raise CheckpointError(f"{model} {_diagnose(names)}")


def _diagnose(names: Collection[str]) -> str:
    def holds(*suffixes: str) -> bool:
        return any(name.endswith(suffixes) and name != "training_args.bin" for name in names)

    if MANIFEST_FILE in names:
        return "is a quantized artifact, not a checkpoint. Name the model that it was made from."
    if "adapter_config.json" in names:
        return (
            "is a LoRA adapter without its base model. Merge the two with peft's "
            "`merge_and_unload()`, call `save_pretrained()`, and name that folder."
        )
    if holds(".gguf") and not holds(".safetensors"):
        return "holds GGUF files, which are converted already. Name the original model."
    if CONFIG_FILE not in names:
        return f"has no {CONFIG_FILE}. Name the folder that `save_pretrained()` wrote."
    if holds(".safetensors"):
        return (
            f"has safetensors files, but neither {SINGLE_FILE} nor {INDEX_FILE}. "
            "Copy the index too, or save the model again with `save_pretrained()`."
        )
    if holds(".bin", ".pt", ".pth"):
        return (
            "has only pickled weights (.bin or .pt), which can run code when read. If you trust "
            "them, load the model in transformers and call `save_pretrained()` to get safetensors."
        )
    return f"has no weights: {SINGLE_FILE} is missing. Download or copy the whole model."


def list_folder(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise unreadable(folder, error) from error


def read_config(folder: Path) -> dict[str, Any]:
    config = _read_object(folder / CONFIG_FILE)
    # The second key is MLX's.
    if scheme := config.get("quantization_config") or config.get("quantization"):
        method = scheme.get("quant_method") if isinstance(scheme, dict) else None
        raise CheckpointError(
            f"This checkpoint is already quantized{f' ({method!r:.40})' if method else ''}. "
            "Paddock does its own quantizing: name the original bf16, f16 or f32 model."
        )
    return config


def read_index(folder: Path) -> dict[str, str]:
    """The shard that holds each tensor."""
    path = folder / INDEX_FILE
    shards = _read_object(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CheckpointError(f"{path} has no `weight_map`. Download or save the model again.")
    for shard in shards.values():
        if not _is_shard_name(shard):
            raise CheckpointError(
                f"{path} names {shard!r:.200}, which is not a safetensors file inside its folder. "
                "Correct the index, or save the model again."
            )
    return shards


def _is_shard_name(name: object) -> bool:
    # By name alone: in the Hub's cache every file is a link that leads out of the folder.
    if not isinstance(name, str) or not name.isprintable() or len(name) > 255:
        return False
    path = PurePosixPath(name)
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts


def check_present(path: Path) -> None:
    """Refuse a missing file, and the stub that Git leaves in place of a large one."""
    try:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. Download or copy the whole model.")
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise unreadable(path, error) from error
    if start == _LFS_POINTER:
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` there, or name the model by its Hub id."
        )


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
    )


def _read_object(path: Path) -> dict[str, Any]:
    check_present(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is over the limit of {MAX_JSON_BYTES // 2**20} MiB.")
    try:
        # From bytes, so that a byte order mark and UTF-16 are recognised.
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}). Correct it, or download the model again."
        ) from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Download the model again.")
    return value
