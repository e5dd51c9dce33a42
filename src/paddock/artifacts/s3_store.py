"""A store in S3, with a cache on each node.

A key's files go to `KEY/DIGEST/NAME`, and then its index to `KEY/.paddock-index.json`. Writing the
index is the one step that makes the key appear, and two writers never mix their files.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from filelock import FileLock

from paddock.artifacts.bucket import AbsentError, Bucket
from paddock.artifacts.folder_store import FolderStore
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
from paddock.errors import DamagedObjectError, StoreUnavailableError
from paddock.spec.progress import ByteCounter, ReportProgress, unreported

_DATA_OBJECT = re.compile(r"([\w.-]+)/(paddock-[0-9a-f]{16})/.+")


class S3Store:
    def __init__(self, url: str, cache: FolderStore) -> None:
        self.url = url
        self._bucket = Bucket(url)
        self._cache = cache

    def prepare(self) -> None:
        self._bucket.create_if_missing()

    def has(self, key: str) -> bool:
        with suppress(AbsentError):
            self._bucket.read(f"{checked_key(key)}/{INDEX_FILE}")
            return True
        return False

    def keys(self) -> list[str]:
        places = (path.partition("/") for path in self._bucket.list())
        return sorted(key for key, _, name in places if name == INDEX_FILE and is_key(key))

    def put(
        self,
        key: str,
        folder: Path,
        progress: ReportProgress = unreported,
        *,
        move: bool = False,
        known: Mapping[str, FileEntry] = {},
    ) -> None:
        checked_key(key)
        self.prepare()
        index = Index.of(folder, known)
        sent, prefix = ByteCounter("upload", index.nbytes, progress), _prefix(key, index)
        for name in index.files:
            self._bucket.upload(folder / name, f"{prefix}/{name}", sent.add)
        self._bucket.write(f"{key}/{INDEX_FILE}", index.model_dump_json().encode())
        if move:
            shutil.rmtree(folder, ignore_errors=True)

    def fetch(self, key: str, progress: ReportProgress = unreported) -> Path:
        try:
            index = self._index(key)
        except StoreUnavailableError:  # an outage need not stop a node that has the folder
            with suppress(DamagedObjectError):
                return self._cache.fetch(key)
            raise
        if not self._is_cached(key, index):  # a cached one does not wait for another's download
            self._cache.prepare()
            with FileLock(self._cache.root / ".download.lock"):
                if not self._is_cached(key, index):  # a node's replicas download it once
                    self._download(key, index, progress)
                    return self._cache.path(key)
        try:
            return self._cache.fetch(key)
        except DamagedObjectError:
            self._cache.delete(key)
            return self.fetch(key, progress)

    def delete(self, key: str) -> None:
        self._cache.delete(key)
        self._bucket.delete([f"{key}/{INDEX_FILE}"])  # first, so that no half of the key is seen
        self._bucket.delete(filter(_DATA_OBJECT.fullmatch, self._bucket.list(key)))

    def claim(self, key: str, claimant: str) -> None:
        self.prepare()
        self._bucket.write(f"{CLAIMS_FOLDER}/{claim_name(key, claimant)}", b"")

    def release(self, key: str, claimant: str) -> None:
        self._bucket.delete([f"{CLAIMS_FOLDER}/{claim_name(key, claimant)}"])

    def claims(self) -> Claims:
        return read_claims(path.partition("/")[2] for path in self._bucket.list(CLAIMS_FOLDER))

    def clear_partial(self, *, older_than_seconds: float = 3600) -> None:
        self._cache.clear_partial()
        self.prepare()
        cutoff = datetime.now(UTC) - timedelta(seconds=older_than_seconds)
        self._bucket.abort_uploads(_DATA_OBJECT, cutoff)
        uploads: defaultdict[tuple[str, str], dict[str, datetime]] = defaultdict(dict)
        for path, modified in self._bucket.list().items():
            if (match := _DATA_OBJECT.fullmatch(path)) and is_key(match[1]):
                uploads[match[1], f"{match[1]}/{match[2]}"][path] = modified
        for (key, prefix), objects in uploads.items():
            if max(objects.values()) <= cutoff and prefix != self._current_prefix(key):
                self._bucket.delete(objects)

    def _index(self, key: str) -> Index:
        try:
            data = self._bucket.read(f"{checked_key(key)}/{INDEX_FILE}")
        except AbsentError:
            raise damaged_object(self._place(key), "it is not in the store") from None
        return Index.parse(data, self._place(key))

    def _current_prefix(self, key: str) -> str | None:
        with suppress(DamagedObjectError):
            return _prefix(key, self._index(key))
        return None

    def _is_cached(self, key: str, index: Index) -> bool:
        with suppress(DamagedObjectError):
            return self._cache.index(key) == index
        return False

    def _download(self, key: str, index: Index, progress: ReportProgress) -> None:
        self._cache.make_room(index.nbytes)
        fetched, prefix = ByteCounter("fetch", index.nbytes, progress), _prefix(key, index)
        with self._cache.writing(key, index) as staged:
            for name in index.files:
                try:
                    self._bucket.download(f"{prefix}/{name}", staged / name, fetched.add)
                except AbsentError:
                    raise damaged_object(self._place(key), f"{name} is missing") from None
            index.verify(staged, self._place(key))

    def _place(self, key: str) -> str:
        return f"{self._bucket.place}/{key}"


def _prefix(key: str, index: Index) -> str:
    return f"{key}/paddock-{index.digest}"
