"""Turns a Hub id or a folder into a checkpoint on this machine, at a fixed revision."""

import hashlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from paddock.artifacts.manifest import CONFIG_FILE
from paddock.engine.architectures import check_supported
from paddock.errors import CheckpointError, DownloadError
from paddock.prepare import layout
from paddock.prepare.hub import HubUnreachableError, Snapshot, cached_snapshot
from paddock.spec.preparation import Progress, ReportProgress, Source
from paddock.text.codec import TEXT_FILES

_TOKENIZER_FILE = "tokenizer.json"
_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+@=-]{0,199}")
_TOKEN = re.compile(r"[!-~]{1,4096}")
_HASH_CHUNK_BYTES = 8 * 2**20


def fetch(
    model: str, *, revision: str | None = None, token: str | None = None, progress: ReportProgress
) -> Source:
    """Raises `DownloadError`, or `CheckpointError` for a model that could not be used.

    The Hub is asked where `revision` points now. If it cannot say, a cached copy is used.
    """
    if folder := _as_folder(model):
        return _from_folder(model, folder, revision, progress)
    _check_hub_name(model, revision)
    token = (token or "").strip() or None
    if token and not _TOKEN.fullmatch(token):
        raise DownloadError("The Hub token holds a space or an odd character. Copy it again.")
    try:
        snapshot = Snapshot(model, revision or "main", token)
    except HubUnreachableError:
        if cached := resolve_cached(model, revision):
            return cached
        raise
    # Everything that can rule the model out comes before its weights.
    weights = layout.find_weights(model, snapshot.names)
    snapshot.download([CONFIG_FILE, weights] if weights == layout.INDEX_FILE else [CONFIG_FILE])
    snapshot.download(_needed_files(model, snapshot.folder, snapshot.names), progress)
    snapshot.remember()
    return Source(name=model, revision=snapshot.commit, folder=snapshot.folder)


def resolve_cached(model: str, revision: str | None = None) -> Source | None:
    """What `fetch` would give with no network, or None where it would fail."""
    try:
        if folder := _as_folder(model):
            return _from_folder(model, folder, revision, progress=lambda _: None)
        _check_hub_name(model, revision)
        if folder := cached_snapshot(model, revision or "main"):
            _present_files(model, folder)
            return Source(name=model, revision=folder.name, folder=folder)
    except (CheckpointError, DownloadError):
        pass
    return None


def _needed_files(model: str, folder: Path, names: Collection[str]) -> list[str]:
    """`folder` holds the config and any index. Weights come last, so with them all is there."""
    weights = layout.find_weights(model, names)
    check_supported(layout.read_config(folder))
    if _TOKENIZER_FILE not in names:
        raise CheckpointError(
            f"{model} has no {_TOKENIZER_FILE}. Load its tokenizer with transformers' "
            "`AutoTokenizer`, and call `save_pretrained()` on a folder that holds the weights."
        )
    shards = set(layout.read_index(folder).values()) if weights == layout.INDEX_FILE else set()
    small = {CONFIG_FILE, *TEXT_FILES}.intersection(names)
    return [*sorted(small), weights, *sorted(shards)]


def _present_files(model: str, folder: Path) -> list[str]:
    names = _needed_files(model, folder, layout.list_folder(folder))
    for name in names:
        layout.check_present(folder / name)
    return names


def _from_folder(
    model: str, folder: Path, revision: str | None, progress: ReportProgress
) -> Source:
    digest = _hash_files(folder, _present_files(model, folder), progress)
    if revision and revision != digest:
        raise DownloadError(
            f"The folder {model} is not at revision {revision!r}: its contents hash to {digest}. "
            "Leave the revision out to use the folder as it is."
        )
    return Source(name=model, revision=digest, folder=folder)


def _hash_files(folder: Path, names: list[str], progress: ReportProgress) -> str:
    digest = hashlib.sha256()
    try:
        sizes = {name: (folder / name).stat().st_size for name in names}
        total, done = sum(sizes.values()), 0
        for name, size in sizes.items():
            digest.update(f"{name}\0{size}\0".encode())
            with (folder / name).open("rb") as file:
                while chunk := file.read(_HASH_CHUNK_BYTES):
                    digest.update(chunk)
                    done += len(chunk)
                    progress(Progress(task="checksum", done=done, total=total, unit="bytes"))
    except OSError as error:
        raise layout.unreadable(folder, error) from error
    return digest.hexdigest()[:40]  # as long as a commit


def _as_folder(model: str) -> Path | None:
    # Unlike Path's methods, these two never raise, whatever the name.
    path = os.path.expanduser(model)  # noqa: PTH111
    return Path(path).resolve() if os.path.isdir(path) else None  # noqa: PTH112


def _check_hub_name(model: str, revision: str | None) -> None:
    if os.path.isfile(model):  # noqa: PTH113
        raise DownloadError(f"{model!r} is a file. Name the folder that holds the whole model.")
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise DownloadError(
            f"There is no folder {model!r:.300}, and that is not a Hub id either. Check the path, "
            "or give an id in the form owner/name."
        ) from None
    if revision and not _REVISION.fullmatch(revision):
        raise DownloadError(f"{revision!r:.100} is not the name of a branch, a tag or a commit.")
