"""A model's folder as a trainer leaves it, and as it is uploaded.

A Trainer leaves a run's folder, with a `checkpoint-N` folder in it for each save. An upload is a
plain tar archive of the files that serving needs.

sentence-transformers keeps each module in a subfolder, as transformers does a second chat template.
Uploads and artifacts have none, so there `1_Pooling/config.json` is named `1_Pooling--config.json`.
"""

import os
import re
import tarfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePath, PurePosixPath

from paddock.errors import CheckpointError
from paddock.spec.base import Record

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CHECKPOINT = re.compile(r"checkpoint-[0-9]{1,20}")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_WITH_TOKENIZER = ("special_tokens_map.json", "chat_template.jinja", "chat_template.json")

MAX_FILES = 2048
FILE_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_KINDS = (".json", ".safetensors", ".jinja", ".txt", ".model", ".bin")
_TRAINING_STATE = (
    *("optimizer", "scheduler", "training_args", "trainer_state", "rng_state"),
    "pytorch_model_fsdp",
)
_CHUNK_BYTES = 1 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)

HEAD_CARD_FILE = "paddock-head.json"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
MODULES_FILE = "modules.json"
MODEL_SETTINGS_FILE = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS_FILE = re.compile(r"sentence_[a-z-]{1,20}_config\.json")
MODULE_FOLDER = re.compile(r"[0-9]{1,3}_\w{1,60}", re.ASCII)
_MODULE_FILE = re.compile(
    rf"{MODULE_FOLDER.pattern}/(config\.json|model\.safetensors|pytorch_model\.bin)"
    rf"|{TRANSFORMER_SETTINGS_FILE.pattern}|{re.escape(MODULES_FILE)}"
    rf"|{re.escape(MODEL_SETTINGS_FILE)}",
    re.ASCII,
)


def local_folder(model: str) -> Path | None:
    """The folder that a model's name stands for, or None for a Hub id."""
    # Unlike Path's methods, these two never raise, whatever the name.
    path = os.path.expanduser(model)  # noqa: PTH111
    return Path(path).resolve() if os.path.isdir(path) else None  # noqa: PTH112


def is_hub_id(model: str) -> bool:
    """It has that form, and is not also the name of a folder here."""
    return _HUB_ID.fullmatch(model) is not None and local_folder(model) is None


def folder_name(folder: PurePath) -> str:
    """Every run has a `checkpoint-500`, so that name takes the run's with it."""
    is_checkpoint = _CHECKPOINT.fullmatch(folder.name) and folder.parent.name
    return f"{folder.parent.name}/{folder.name}" if is_checkpoint else folder.name


def tokenizer_of_run(folder: Path) -> dict[str, Path]:
    """By name, the run's files that stand in for a checkpoint's missing tokenizer."""
    folder = folder.resolve()
    if not _lacks_tokenizer(folder) or not _holds(folder.parent, "tokenizer.json"):
        return {}
    return {
        name: folder.parent / name
        for name in (*_TOKENIZER, *_WITH_TOKENIZER)
        if _holds(folder.parent, name) and not _holds(folder, name)
    }


def text_elsewhere(folder: Path) -> dict[str, Path]:
    """By flat name, the tokenizer's files and templates that are not directly in the folder."""
    found = tokenizer_of_run(folder)
    places = (folder, folder.resolve().parent) if "chat_template.jinja" in found else (folder,)
    if place := next((each for each in places if _holds(each, TOOL_TEMPLATE_FILE)), None):
        found[flat_name(TOOL_TEMPLATE_FILE)] = place / TOOL_TEMPLATE_FILE
    return found


def files_elsewhere(folder: Path) -> dict[str, Path]:
    """By flat name, all of a model's files that may not be directly in its folder."""
    modules = {flat_name(name): path for name, path in module_files(folder).items()}
    return text_elsewhere(folder) | modules


def checkpoints_of(run: Path) -> list[Path]:
    """Oldest first."""
    saves = (path for path in run.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name))
    return sorted(saves, key=lambda path: (len(path.name), path.name))


def holds_model(folder: Path) -> bool:
    return _holds(folder, "config.json", "adapter_config.json")


def check_servable(folder: Path) -> None:
    """Refuses a run that has no model of its own, and a checkpoint with no tokenizer at hand."""
    if _holds(folder, "adapter_config.json"):  # its base model has a tokenizer
        return
    if not _holds(folder, "config.json"):
        if saves := checkpoints_of(folder):
            raise CheckpointError(
                f"{folder} holds checkpoints, and no model of its own. Name one, such as "
                f"{saves[-1]}."
            )
    elif _lacks_tokenizer(folder.resolve()) and not tokenizer_of_run(folder):
        raise CheckpointError(
            f"{folder} has no tokenizer, nor has the folder above it. Save there the one that it "
            "was trained with, and every checkpoint of the run will use it: "
            f"AutoTokenizer.from_pretrained(BASE).save_pretrained({str(folder.resolve().parent)!r})"
        )


def module_names(names: Collection[str]) -> list[str]:
    """Those of a model's paths that are sentence-transformers' own, with weights just once."""
    own = set(filter(_MODULE_FILE.fullmatch, names)) if MODULES_FILE in names else set()
    safe = (PurePosixPath(name) for name in own if name.endswith(".safetensors"))
    return sorted(own - {str(path.with_name("pytorch_model.bin")) for path in safe})


def module_files(folder: Path) -> dict[str, Path]:
    """By the name that the library gives each, whether or not the folder has been flattened."""
    if not _holds(folder, MODULES_FILE):
        return {}
    found = {
        path.relative_to(folder).as_posix().replace("--", "/"): path
        for path in (*folder.glob("*"), *folder.glob("[0-9]*/*"))
    }
    return {name: found[name] for name in module_names(found) if found[name].is_file()}


def flat_name(name: str) -> str:
    return name.replace("/", "--")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
    )


def _lacks_tokenizer(folder: Path) -> bool:
    return bool(_CHECKPOINT.fullmatch(folder.name)) and not _holds(folder, *_TOKENIZER)


def _holds(folder: Path, *names: str) -> bool:
    # Unlike Path's method, this never raises.
    return any(os.path.isfile(folder / name) for name in names)  # noqa: PTH113


class Upload(Record):
    upload: str  # for the submission's field of that name


def files_to_serve(folder: Path) -> dict[str, Path]:
    """By name. It leaves out code, a trainer's state, and second copies of the weights."""
    try:
        files = [
            path
            for path in sorted(folder.iterdir())
            if path.suffix in _KINDS and FILE_NAME.fullmatch(path.name) and path.is_file()
        ]
    except OSError as error:
        raise unreadable(folder, error) from error
    has_safetensors = any(path.name.startswith("model.safetensors") for path in files)
    unwanted = (*_TRAINING_STATE, *(["pytorch_model"] if has_safetensors else []))
    files = [path for path in files if not path.name.startswith(unwanted)]
    check_servable(folder)
    if not any(
        path.name in ("config.json", "adapter_config.json", HEAD_CARD_FILE) for path in files
    ):
        raise CheckpointError(
            f"{folder} has no config.json. Name the folder that `save_pretrained()` wrote."
        )
    return {path.name: path for path in files} | files_elsewhere(folder)


class Archive:
    """Made as it is read, with its length known beforehand."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = files
        self._sizes = {name: path.stat().st_size for name, path in files.items()}
        padded = sum(size + -size % tarfile.BLOCKSIZE for size in self._sizes.values())
        self.nbytes = len(files) * tarfile.BLOCKSIZE + padded + len(_END)

    def __iter__(self) -> Iterator[bytes]:
        for name, size in self._sizes.items():
            header = tarfile.TarInfo(name)
            header.size = size
            yield header.tobuf(tarfile.GNU_FORMAT)
            yield from read_chunks(self._files[name], size)
            yield bytes(-size % tarfile.BLOCKSIZE)
        yield _END


def read_chunks(path: Path, size: int) -> Iterator[bytes]:
    """The file, which must have that size."""
    try:
        with path.open("rb") as file:
            while size and (chunk := file.read(min(size, _CHUNK_BYTES))):
                size -= len(chunk)
                yield chunk
            if size or file.read(1):
                raise CheckpointError(f"{path} changed as it was read. Wait until it is saved.")
    except OSError as error:
        raise unreadable(path, error) from error
