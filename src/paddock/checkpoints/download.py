"""Turns a Hub id or a folder into a checkpoint on this machine, at a fixed revision."""

import hashlib
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from paddock.artifacts.manifest import CONFIG_FILE
from paddock.checkpoints import host, layout
from paddock.checkpoints.adapters.lora import is_merged_in
from paddock.checkpoints.convert import conversion_needed
from paddock.checkpoints.hub import (
    RATE_WINDOW_SECONDS,
    HubRateLimitError,
    HubUnreachableError,
    NoteDownload,
    Snapshot,
    cached_snapshot,
)
from paddock.checkpoints.layout import AdapterSource, Source, base_model
from paddock.checkpoints.sentence_modules import kind_of, read_modules
from paddock.errors import CheckpointError, DownloadError
from paddock.spec.deployment import BackendChoice
from paddock.spec.model_folders import (
    MODULES_FILE,
    TOOL_TEMPLATE_FILE,
    check_servable,
    local_folder,
    module_files,
    module_names,
    read_chunks,
    text_elsewhere,
    unreadable,
)
from paddock.spec.progress import ByteCounter, Progress, ReportProgress, unreported
from paddock.text.files import TEXT_FILES

MAX_RATE_WAIT_SECONDS = 3 * RATE_WINDOW_SECONDS

_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+@=-]{0,199}")
_TOKEN = re.compile(r"[!-~]{1,4096}")


def fetch(
    model: str,
    *,
    revision: str | None = None,
    base: tuple[str, str] | None = None,
    ignores_adapter: bool = False,
    token: str | None = None,
    backend: BackendChoice = "auto",
    is_trusted: bool = True,
    owns_cache: bool = True,
    note: NoteDownload | None = None,
    progress: ReportProgress = unreported,
) -> Source:
    """Raises `DownloadError`, or `CheckpointError` for a model that `backend` could not use.

    The Hub is asked where `revision` points now. If it cannot say, a cached copy is used, but only
    for a caller who `owns_cache`. Anyone else gets no file that the Hub would not give them.
    An adapter brings its base model, which may be a folder only if the adapter is a trusted one.
    `base` is a model and its revision, to be used in place of the one that the adapter names.
    """

    def fetch_one(name: str, revision: str | None) -> Source:
        if folder := local_folder(name):
            return _from_folder(name, folder, revision, backend, progress)
        attempt = partial(_from_hub, name, revision, token, backend, progress, note, owns_cache)
        return _within_rate_limit(attempt, progress)

    source = fetch_one(model, revision)
    names = layout.list_folder(source.folder)
    if not layout.find_adapter(names) or (ignores_adapter and not _is_only_adapter(source)):
        if base is not None:
            raise CheckpointError(f"{source.name} is a whole model. Only an adapter has a `base`.")
        return source
    name, revision = base_model(source.folder)
    has_whole_weights = not _is_only_adapter(source)
    names_itself = name == source.name or local_folder(name) == source.folder
    if base is None and has_whole_weights and names_itself:
        return AdapterSource(**dict(source), base=source)
    if base is not None:
        name, revision = base[0], None if local_folder(base[0]) else base[1]
    elif local_folder(name) and not (is_trusted and local_folder(source.name)):
        if has_whole_weights:
            raise _ambiguous(source)
        raise CheckpointError(
            f"The adapter {source.name} names a folder as its base model, and may name a Hub id "
            f"alone. Correct `base_model_name_or_path` in its {layout.ADAPTER_CONFIG_FILE}, or "
            "name a submission as its `base`."
        )
    try:
        found = fetch_one(name, revision)
    except DownloadError as error:
        if has_whole_weights and not isinstance(error, HubUnreachableError):
            raise _ambiguous(source) from None
        raise type(error)(f"{source.name} is an adapter for another model. {error}") from None
    if layout.find_adapter(layout.list_folder(found.folder)):
        raise CheckpointError(f"The base model of {source.name} is an adapter too. Merge it first.")
    if base is not None and found.revision != base[1]:
        raise CheckpointError(f"{name} has changed since it was submitted. Submit it again first.")
    is_merged = has_whole_weights and is_merged_in(source.folder, found.folder)
    if is_merged is None:
        raise _ambiguous(source)
    return source if is_merged else AdapterSource(**dict(source), base=found)


def _ambiguous(source: Source) -> CheckpointError:
    return CheckpointError(
        f"{source.name} holds an adapter and a whole model's weights, and Paddock could not tell "
        "from the adapter's base whether it is merged into them. If it is, as torchtune saves it, "
        "submit it with `ignore_adapter` true. If not, move the adapter to a folder of its own, "
        "submit the whole model, and name that as the adapter's `base`."
    )


def _is_only_adapter(source: Source) -> bool:
    names = layout.list_folder(source.folder)
    return layout.find_weights(source.name, names) in layout.ADAPTER_FILES


def _within_rate_limit(attempt: Callable[[], Source], progress: ReportProgress) -> Source:
    """Each attempt keeps the files that the last one fetched."""
    patience = MAX_RATE_WAIT_SECONDS
    while True:
        try:
            return attempt()
        except HubRateLimitError as error:
            if patience <= 0:
                raise
            seconds = min(error.seconds, patience)
        patience -= seconds
        for waited in range(seconds + 1):
            progress(Progress(task="Hub rate limit", done=waited, total=seconds))
            time.sleep(waited < seconds)


def _from_hub(
    model: str,
    revision: str | None,
    token: str | None,
    backend: BackendChoice,
    progress: ReportProgress,
    note: NoteDownload | None,
    owns_cache: bool,
) -> Source:
    _check_hub_name(model, revision)
    token = (token or "").strip() or None
    if token and not _TOKEN.fullmatch(token):
        raise DownloadError("The Hub token holds a space or an odd character. Copy it again.")
    try:
        snapshot = Snapshot(model, revision or "main", token, note)
    except HubUnreachableError:
        if owns_cache:
            with suppress(CheckpointError, DownloadError):
                return _from_cache(model, revision)
        raise
    # Everything that can rule the model out comes before its weights.
    weights = layout.find_weights(model, snapshot.names)
    if not owns_cache:
        snapshot.check_access(weights)
    configs = (name for name in (CONFIG_FILE, layout.ADAPTER_CONFIG_FILE) if name in snapshot.names)
    described = (*configs, weights, *module_names(snapshot.names))
    snapshot.download([name for name in described if name.endswith(".json")])
    snapshot.download(_needed_files(model, snapshot.folder, snapshot.names, backend), progress)
    snapshot.remember()
    return Source(name=model, revision=snapshot.commit, folder=snapshot.folder)


def _from_cache(model: str, revision: str | None) -> Source:
    if not (folder := cached_snapshot(model, revision or "main")):
        raise DownloadError(f"{model} is not in the cache.")
    _present_files(model, folder, "auto")
    return Source(name=model, revision=folder.name, folder=folder)


def _needed_files(
    model: str, folder: Path, names: layout.Names, backend: BackendChoice
) -> list[str]:
    """`folder` holds the configs and any index. Weights come last, so with them all is there."""
    weights = layout.find_weights(model, names)
    small = {*TEXT_FILES, TOOL_TEMPLATE_FILE, *module_names(names)}
    if adapter := layout.find_adapter(names):
        if MODULES_FILE in names:
            raise CheckpointError(
                f"{model} is an adapter for a sentence-transformers model. Merge it with peft's "
                "`merge_and_unload()`, save the whole model, and name that folder."
            )
        base_model(folder)
        small |= {layout.ADAPTER_CONFIG_FILE, *({adapter} - {weights})}
    if weights != adapter:
        config = layout.read_config(folder)
        if layout.is_classifier(config) or kind_of(folder) == "chat":
            host.check_runnable(config, backend)
        else:
            read_modules(folder)
            host.check_retrieves(config, backend)
        if not layout.has_tokenizer(names):
            raise CheckpointError(
                f"{model} has no {layout.TOKENIZER_FILE}. Load its tokenizer with transformers' "
                "`AutoTokenizer`, and call `save_pretrained()` on a folder that holds the weights."
            )
    if need := conversion_needed(model, names):
        host.require_torch(need)
    if layout.TOKENIZER_FILE not in names:
        small.update(layout.OLD_TOKENIZER_FILES)
    large = dict.fromkeys([weights, *layout.list_shards(folder, weights)])
    return [*sorted(small.intersection(names)), *large]


def _present_files(model: str, folder: Path, backend: BackendChoice) -> dict[str, Path]:
    check_servable(folder)
    elsewhere = text_elsewhere(folder) | module_files(folder)
    names = _needed_files(model, folder, layout.list_folder(folder) | elsewhere.keys(), backend)
    paths = {name: elsewhere.get(name, folder / name) for name in names}
    for path in paths.values():
        layout.check_present(path)
    return paths


def _from_folder(
    model: str, folder: Path, revision: str | None, backend: BackendChoice, progress: ReportProgress
) -> Source:
    digest = _hash_files(folder, _present_files(model, folder, backend), progress)
    if revision and revision != digest:
        raise DownloadError(
            f"The folder {model} is not at revision {revision!r}: its contents hash to {digest}. "
            "Leave the revision out to use the folder as it is."
        )
    return Source(name=model, revision=digest, folder=folder)


def _hash_files(folder: Path, paths: dict[str, Path], progress: ReportProgress) -> str:
    try:
        sizes = {name: path.stat().st_size for name, path in paths.items()}
    except OSError as error:
        raise unreadable(folder, error) from error
    digest, hashed = hashlib.sha256(), ByteCounter("checksum", sum(sizes.values()), progress)
    for name, size in sizes.items():
        digest.update(f"{name}\0{size}\0".encode())
        for chunk in hashed.counting(read_chunks(paths[name], size)):
            digest.update(chunk)
    return digest.hexdigest()[:40]  # as long as a commit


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
