"""Writes an artifact a tensor at a time. It appears whole or not at all."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from paddock.artifacts.manifest import (
    ALIGNMENT,
    CONFIG_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    ArrayEntry,
    ArtifactInfo,
    FileEntry,
    FileName,
    Manifest,
    TensorEntry,
    encode_manifest,
    read_manifest,
)
from paddock.artifacts.staging import Staging, explaining_disk
from paddock.engine.tensors import EncodedTensor
from paddock.errors import ArtifactError
from paddock.text.files import TEXT_FILES, read_text

PAGE_BYTES = 16 * 1024  # Apple's page, and a multiple of the usual one
LARGE_ARRAY_BYTES = 256 * 1024
SYNC_EVERY_BYTES = 32 * 2**20
_FILE_NAME = TypeAdapter[str](FileName)


class ArtifactWriter:
    """A context manager. Leaving it without `commit` leaves `out` as it was."""

    def __init__(self, out: Path) -> None:
        self._out = Path(os.path.realpath(out))
        self._files: dict[str, FileEntry] = {}
        self._tensors: dict[str, TensorEntry] = {}

    def __enter__(self) -> Self:
        with self._reporting(), ExitStack() as stack:
            _check_replaceable(self._out, new_files=None)
            self._staging = Staging(self._out)
            stack.callback(self._staging.close)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @cached_property
    def _weights(self) -> "_HashedFile":
        weights = _HashedFile(self._staging.folder / WEIGHTS_FILE)
        self._cleanup.callback(weights.close)
        return weights

    def add_tensor(self, name: str, tensor: EncodedTensor) -> None:
        if name in self._tensors:
            raise ValueError(f"tensor {name!r} was added twice")
        with self._reporting():
            arrays = {role: self._append(array) for role, array in tensor.arrays.items()}
        self._tensors[name] = TensorEntry(
            encoding=tensor.encoding,
            shape=tensor.shape,
            arrays=arrays,
            options=dict(tensor.options),
        )

    def add_file(self, name: str, data: bytes | Iterable[bytes]) -> None:
        if _FILE_NAME.validate_python(name) in {MANIFEST_FILE, WEIGHTS_FILE, *self._files}:
            raise ValueError(f"the file name {name!r} is taken")
        with self._reporting():
            self._files[name] = self._write_file(name, data)

    def add_text_files(self, checkpoint: Path, config: dict[str, Any]) -> None:
        """The config, tokenizer and templates. Other programs read them in UTF-8 alone."""
        self.add_file(CONFIG_FILE, json.dumps(config, indent=2).encode())
        for name in TEXT_FILES:
            if name != CONFIG_FILE and (checkpoint / name).is_file():
                self.add_file(name, read_text(checkpoint / name).encode())

    def commit(self, info: ArtifactInfo) -> None:
        with self._reporting():
            files = self._files
            if info.backend == "native":
                self._weights.pad(ALIGNMENT)
                files = {WEIGHTS_FILE: self._weights.finish(), **files}
            manifest = Manifest(info=info, files=files, tensors=self._tensors)
            self._write_file(MANIFEST_FILE, encode_manifest(manifest.model_dump(mode="json")))
            _check_replaceable(self._out, new_files=files)
            self._staging.publish()

    def _append(self, array: NDArray[Any]) -> ArrayEntry:
        self._weights.pad(PAGE_BYTES if array.nbytes >= LARGE_ARRAY_BYTES else ALIGNMENT)
        entry = ArrayEntry.model_validate(
            {"dtype": str(array.dtype), "shape": array.shape, "offset": self._weights.size}
        )
        self._weights.write(np.ascontiguousarray(array).data)
        return entry

    def _write_file(self, name: str, data: bytes | Iterable[bytes]) -> FileEntry:
        file = _HashedFile(self._staging.folder / name)
        try:
            for piece in [data] if isinstance(data, bytes) else data:
                file.write(piece)
            return file.finish()
        finally:
            file.close()

    def _reporting(self) -> AbstractContextManager[None]:
        failure = f"Cannot write the artifact to {self._out}"
        return explaining_disk(ArtifactError, failure, "or choose another folder")


class _HashedFile:
    """Unbuffered, so that closing it after a failure has nothing left to write.

    It goes to the disk while it grows, so that `finish` has little left to wait for.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        self._hash = hashlib.sha256()
        self.size = self._size_at_sync = 0
        self._syncer = ThreadPoolExecutor(1, "artifact-sync")
        self._syncing: Future[None] | None = None

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B")
        self._hash.update(rest)
        self.size += len(rest)
        while rest:
            rest = rest[self._file.write(rest) :]
        is_syncing = self._syncing is not None and not self._syncing.done()
        if self.size - self._size_at_sync >= SYNC_EVERY_BYTES and not is_syncing:
            self._begin_sync()

    def pad(self, multiple: int) -> None:
        self.write(bytes(-self.size % multiple))

    def finish(self) -> FileEntry:
        self._begin_sync().result()
        return FileEntry(size=self.size, sha256=self._hash.hexdigest())

    def close(self) -> None:
        self._syncer.shutdown()
        self._file.close()

    def _begin_sync(self) -> Future[None]:
        if self._syncing is not None:
            self._syncing.result()  # the system reports a failed write to one sync alone
        self._size_at_sync = self.size
        self._syncing = self._syncer.submit(os.fsync, self._file.fileno())
        return self._syncing


def _check_replaceable(out: Path, new_files: Collection[str] | None) -> None:
    """Refuse unless replacing `out` loses nothing but an artifact."""
    if not out.exists():
        return
    if not out.is_dir():
        raise ArtifactError(f"{out} is a file. Name a new or empty folder for the artifact.")
    if out.is_mount() or out.samefile(os.curdir):
        raise ArtifactError(
            f"{out} is a mount point or the current folder, so it cannot be replaced in one step. "
            "Name a folder inside it."
        )
    foreign = {path.name for path in out.iterdir()} - {".DS_Store"}
    if MANIFEST_FILE in foreign:
        try:
            own: Collection[str] = read_manifest(out).files
        except ArtifactError:
            # A damaged artifact cannot list its files, but its successor has the same ones.
            own = foreign if new_files is None else new_files
        foreign = foreign - {MANIFEST_FILE, *own}
    if foreign:
        raise ArtifactError(
            f"{out} holds files that are not an artifact's, such as {min(foreign)!r}. "
            "Move them, or name a new or empty folder."
        )
