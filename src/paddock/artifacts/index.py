"""What a store keeps beside a folder: its key, its files' checksums, and who claims it.

Claims let databases share a store: each claims what it needs, and the last to let go deletes it.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationError

from paddock.artifacts.manifest import FileEntry
from paddock.errors import ArtifactError, DamagedObjectError
from paddock.spec.base import Record

INDEX_FILE = ".paddock-index.json"
MAX_FILES = 10_000
_KEY = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")

CLAIMS_FOLDER = ".paddock-claims"

Claims = dict[str, set[str]]  # who claims each key


def _stays_inside(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")) or not name.isprintable():
        raise ValueError(f"{name!r} is not a plain relative path")
    return name


class Index(Record):
    files: dict[Annotated[str, AfterValidator(_stays_inside)], FileEntry] = Field(
        max_length=MAX_FILES
    )

    @classmethod
    def of(cls, folder: Path, known: Mapping[str, FileEntry] = {}) -> Self:
        """Links to files are followed, as the Hub's cache needs."""
        paths = sorted(p for p in folder.rglob("*") if p.is_file() and p != folder / INDEX_FILE)
        if not 0 < len(paths) <= MAX_FILES:
            raise ArtifactError(
                f"{folder} has {len(paths):,} files. The store takes from 1 to {MAX_FILES:,}."
            )
        names = (path.relative_to(folder).as_posix() for path in paths)
        try:
            return cls(files={name: known.get(name) or _entry(folder / name) for name in names})
        except ValidationError:
            raise ArtifactError(
                f"A file in {folder} has a name that is not printable text. Rename it."
            ) from None

    @classmethod
    def parse(cls, data: bytes, place: str) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError:
            raise damaged_object(place, "its list of files is unreadable") from None

    @property
    def nbytes(self) -> int:
        return sum(entry.size for entry in self.files.values())

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    def verify(self, folder: Path, place: str) -> None:
        for name, entry in self.files.items():
            if not (folder / name).is_file():
                raise damaged_object(place, f"{name} is missing")
            if _entry(folder / name) != entry:
                raise damaged_object(place, f"{name} does not match its checksum")


def damaged_object(place: str, cause: str) -> DamagedObjectError:
    return DamagedObjectError(
        f"Cannot use {place}: {cause}. Trying again will not help: submit the model again."
    )


def is_key(text: str) -> bool:
    return _KEY.fullmatch(text) is not None


def checked_key(key: str) -> str:
    if not is_key(key):
        raise ArtifactError(
            f"{key[:200]!r} cannot name a stored folder. Use up to 200 letters, digits, dots, "
            "dashes and underscores, starting with neither a dot nor a dash."
        )
    return key


def _entry(path: Path) -> FileEntry:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return FileEntry(size=file.tell(), sha256=digest)


def claim_name(key: str, claimant: str) -> str:
    """A claim is an empty file or object of this name, in `CLAIMS_FOLDER`."""
    return f"{checked_key(key)}.{claimant}"


def read_claims(names: Iterable[str]) -> Claims:
    claims: Claims = defaultdict(set)
    for key, _, claimant in (name.rpartition(".") for name in names):
        if is_key(key):
            claims[key].add(claimant)
    return dict(claims)
