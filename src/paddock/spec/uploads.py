"""A model's folder as it is uploaded: a plain tar archive of the files that serving needs."""

import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from paddock.errors import CheckpointError
from paddock.spec.base import Record
from paddock.spec.training_runs import check_servable, tokenizer_of_run

MAX_FILES = 2048
FILE_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_KINDS = (".json", ".safetensors", ".jinja", ".txt", ".model", ".bin")
_TRAINING_STATE = ("optimizer", "scheduler", "training_args", "trainer_state", "rng_state")
_CHUNK_BYTES = 1 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)


class Upload(Record):
    upload: str  # for the submission's field of that name


def files_to_serve(folder: Path) -> list[Path]:
    """Leaves out code, subfolders, a trainer's state, and second copies of the weights."""
    try:
        files = [
            path
            for path in sorted(folder.iterdir())
            if path.suffix in _KINDS and FILE_NAME.fullmatch(path.name) and path.is_file()
        ]
    except OSError as error:
        raise CheckpointError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    has_safetensors = any(path.suffix == ".safetensors" for path in files)
    unwanted = (*_TRAINING_STATE, *(["pytorch_model"] if has_safetensors else []))
    files = [path for path in files if not path.name.startswith(unwanted)]
    check_servable(folder)
    if not any(path.name in ("config.json", "adapter_config.json") for path in files):
        raise CheckpointError(
            f"{folder} has no config.json. Name the folder that `save_pretrained()` wrote."
        )
    return [*files, *tokenizer_of_run(folder).values()]


class Archive:
    """Made as it is read, with its length known beforehand."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._sizes = {path: path.stat().st_size for path in files}
        padded = sum(size + -size % tarfile.BLOCKSIZE for size in self._sizes.values())
        self.nbytes = len(files) * tarfile.BLOCKSIZE + padded + len(_END)

    def __iter__(self) -> Iterator[bytes]:
        for path, size in self._sizes.items():
            header = tarfile.TarInfo(path.name)
            header.size = size
            yield header.tobuf(tarfile.GNU_FORMAT)
            yield from _read(path, size)
            yield bytes(-size % tarfile.BLOCKSIZE)
        yield _END


def _read(path: Path, size: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while size and (chunk := file.read(min(size, _CHUNK_BYTES))):
                size -= len(chunk)
                yield chunk
            if size or file.read(1):
                raise CheckpointError(f"{path} changed as it was sent. Wait until it is saved.")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
