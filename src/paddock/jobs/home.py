"""The home folder: where artifacts are kept, and how servers that share it take turns."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from paddock.artifacts.staging import Staging
from paddock.errors import ConfigurationError
from paddock.spec.ids import slugify
from paddock.telemetry import get_logger

log = get_logger(__name__)


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._artifacts = folder / "artifacts"

    def create(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise self._unusable(error) from error

    @property
    def writable(self) -> bool:
        """Whether the folder, or else the nearest one above it, may be written."""
        existing = self.nearest_existing
        return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)

    @property
    def nearest_existing(self) -> Path:
        return next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))

    def artifact(self, model: str, revision: str, variant: str) -> Path:
        """`variant` names the profile and the quantizer's version."""
        digits = re.sub(r"\W", "", revision)[-16:]
        return self._artifacts / f"{_stem(model)}.{digits}.{variant}"

    def remember(self, model: str, ref: str, variant: str, artifact: Path) -> None:
        """Note which artifact a branch, tag or commit led to, for when its download is gone."""
        if self.recall(model, ref, variant) != artifact:
            note = self._note(model, ref, variant)
            with suppress(OSError):  # the note only saves a download
                note.parent.mkdir(exist_ok=True)
                note.write_text(artifact.name)

    def recall(self, model: str, ref: str, variant: str) -> Path | None:
        try:
            name = self._note(model, ref, variant).read_text()
        except (OSError, ValueError):
            return None
        return self._artifacts / name if re.fullmatch(r"\w[\w.-]*", name) else None

    @contextmanager
    def building(self, artifact: Path) -> Iterator[None]:
        """Wait until no other process builds this artifact. A killed holder's lock is released."""
        lock = FileLock(self.folder / "locks" / f"{artifact.name}.lock")
        with ExitStack() as stack:
            try:
                try:
                    stack.enter_context(lock.acquire(timeout=0))
                except Timeout:
                    log.info("waiting for another process to quantize", artifact=artifact.name)
                    stack.enter_context(lock.acquire(poll_interval=0.25))
            except OSError as error:
                raise self._unusable(error) from error
            yield

    def clear_partial_files(self) -> None:
        clear_partial_files_beside(self._artifacts / "any")

    def _note(self, model: str, ref: str, variant: str) -> Path:
        digest = hashlib.sha256(f"{model}@{ref}".encode()).hexdigest()[:16]
        return self.folder / "refs" / f"{_stem(model)}.{digest}.{variant}"

    def _unusable(self, error: OSError) -> ConfigurationError:
        return ConfigurationError(
            f"Cannot write to the home folder {self.folder}: {error.strerror}. "
            "Choose another with --home."
        )


def clear_partial_files_beside(artifact: Path) -> None:
    """Remove what killed jobs left. What a live one is writing stays."""
    with suppress(OSError):  # a read-only home may still hold good artifacts
        if artifact.parent.is_dir():
            Staging(artifact).close()


def _stem(model: str) -> str:
    return slugify(slugify(model)[-96:])
