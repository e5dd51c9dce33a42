"""The artifact store: named folders that every node can fetch, kept in a folder or in S3."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.index import Claims
from paddock.artifacts.manifest import FileEntry
from paddock.errors import ConfigurationError
from paddock.spec.progress import ReportProgress


class Store(Protocol):
    """It holds any folder, so it also carries uploaded checkpoints to workers. Every call blocks.

    The class of a failure says what may help. `StoreUnavailableError`: trying again.
    `DamagedObjectError`: storing the folder anew. `ConfigurationError`: only the operator.
    """

    @property
    def url(self) -> str:
        """What `open_store` takes to open the same store on another node."""

    def prepare(self) -> None:
        """Create the folder or the bucket if it is missing, which also shows that it answers."""

    def has(self, key: str) -> bool: ...

    def keys(self) -> list[str]: ...

    def put(
        self,
        key: str,
        folder: Path,
        progress: ReportProgress = ...,
        *,
        move: bool = False,
        known: Mapping[str, FileEntry] = ...,
    ) -> None:
        """The key appears whole or not at all, replacing any other. `move` consumes `folder`.

        Files in `known` are not hashed again, and `fetch` holds them to those checksums.
        """

    def fetch(self, key: str, progress: ReportProgress = ...) -> Path:
        """A folder on this node, with every checksum verified. Do not change it."""

    def delete(self, key: str) -> None:
        """This node's cached copy goes too. A key that is absent is no error."""

    def claim(self, key: str, claimant: str) -> None:
        """Record that a database needs the key, which need not be there yet."""

    def release(self, key: str, claimant: str) -> None: ...

    def claims(self) -> Claims: ...

    def clear_partial(self, *, older_than_seconds: float = ...) -> None:
        """Remove what killed writers left.

        A folder knows by locks which writers live. S3 can only go by age, an hour by default.
        """


def open_store(url: str | Path, cache: Path) -> Store:
    """`url` is a path, `file:///PATH` or `s3://BUCKET/PREFIX`. Nothing is touched yet.

    `cache` is where this node keeps its copies. A folder store needs none: it is used in place.
    """
    text = str(url)
    scheme, separator, _ = text.partition("://")
    if not separator:
        return FolderStore(Path(text).expanduser().absolute())
    if scheme == "s3":
        from paddock.artifacts.s3_store import S3Store  # slow to import

        return S3Store(text, FolderStore(cache.expanduser()))
    if text.startswith("file:///"):
        return FolderStore(Path(unquote(urlsplit(text).path)))
    raise ConfigurationError(
        "--artifact-url must be a folder's path, file:///PATH or s3://BUCKET/PREFIX."
    )
