"""A store that is a folder, with a folder in it for each key. It is also a node's cache of S3."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

from paddock.artifacts.index import (
    CLAIMS_FOLDER,
    INDEX_FILE,
    Claims,
    Index,
    checked_key,
    claim_name,
    damaged_object,
    is_key,
    read_claims,
)
from paddock.artifacts.manifest import FileEntry
from paddock.artifacts.staging import Staging, clear_abandoned, explaining_disk
from paddock.errors import ConfigurationError
from paddock.spec.progress import ByteCounter, ReportProgress, unreported


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def path(self, key: str) -> Path:
        return self.root / checked_key(key)

    def prepare(self) -> None:
        with self._reporting():
            self.root.mkdir(parents=True, exist_ok=True)

    def has(self, key: str) -> bool:
        with self._reporting():
            return (self.path(key) / INDEX_FILE).is_file()

    def keys(self) -> list[str]:
        names = (index.parent.name for index in self.root.glob(f"*/{INDEX_FILE}"))
        return sorted(filter(is_key, names))

    def index(self, key: str) -> Index:
        if not self.has(key):
            raise damaged_object(str(self.path(key)), "it is not in the store")
        with self._reporting():
            return Index.parse((self.path(key) / INDEX_FILE).read_bytes(), str(self.path(key)))

    def put(
        self,
        key: str,
        folder: Path,
        progress: ReportProgress = unreported,
        *,
        move: bool = False,
        known: Mapping[str, FileEntry] = {},
    ) -> None:
        with self._reporting():
            index = Index.of(folder, known)
            in_place = folder.resolve() == self.path(key).resolve()
        placed = ByteCounter("upload", index.nbytes, progress)
        with self.writing(key, index) as staged:
            for name, entry in index.files.items():
                _place(folder / name, staged / name, link=move or in_place)
                placed.add(entry.size)
        if move and not in_place:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def writing(self, key: str, index: Index) -> Iterator[Path]:
        """A hidden folder to fill with the index's files. It becomes the key if nothing fails."""
        with self._reporting(), closing(Staging(self.path(key))) as staging:
            for name in index.files:
                (staging.folder / name).parent.mkdir(parents=True, exist_ok=True)
            yield staging.folder
            (staging.folder / INDEX_FILE).write_text(index.model_dump_json(), encoding="utf-8")
            for name in (*index.files, INDEX_FILE):
                with (staging.folder / name).open("rb") as file:
                    os.fsync(file.fileno())
            staging.publish()

    def fetch(self, key: str, progress: ReportProgress = unreported) -> Path:
        folder = self.path(key)
        with self._reporting():
            self.index(key).verify(folder, str(folder))
        with suppress(OSError):  # a read-only store serves as well
            os.utime(folder)
        return folder

    def delete(self, key: str) -> None:
        if self.path(key).exists():
            # Moved out of sight first, so that a kill leaves no half of it under its key.
            with (
                self._reporting(),
                closing(Staging(self.path(key))) as staging,
                suppress(FileNotFoundError),
            ):
                self.path(key).rename(staging.folder / key)

    def claim(self, key: str, claimant: str) -> None:
        with self._reporting():
            (self.root / CLAIMS_FOLDER).mkdir(parents=True, exist_ok=True)
            (self.root / CLAIMS_FOLDER / claim_name(key, claimant)).touch()

    def release(self, key: str, claimant: str) -> None:
        with self._reporting():
            (self.root / CLAIMS_FOLDER / claim_name(key, claimant)).unlink(missing_ok=True)

    def claims(self) -> Claims:
        folder = self.root / CLAIMS_FOLDER
        with self._reporting():
            return read_claims(path.name for path in folder.iterdir()) if folder.is_dir() else {}

    def clear_partial(self, *, older_than_seconds: float = 0) -> None:
        clear_abandoned(self.root)

    def make_room(self, nbytes: int) -> None:
        """For a cache: drop the least recently fetched until `nbytes` more would fit the disk."""
        self.prepare()
        with suppress(FileNotFoundError):  # another process is doing the same
            for key in sorted(self.keys(), key=lambda key: self.path(key).stat().st_mtime):
                if shutil.disk_usage(self.root).free >= nbytes:
                    return
                self.delete(key)

    def _reporting(self) -> AbstractContextManager[None]:
        failure = f"Cannot use the artifact folder {self.root}"
        return explaining_disk(ConfigurationError, failure, "then try again")


def _place(source: Path, target: Path, *, link: bool) -> None:
    if link:
        with suppress(OSError):  # such as across file systems
            target.hardlink_to(source.resolve())
            return
    shutil.copyfile(source, target)
