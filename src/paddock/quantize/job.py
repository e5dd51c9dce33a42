"""The download, quantize and upload stages' work. It runs in a job's process, not the server's.

`orders` has what the server sends it and gets back.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.home import Home
from paddock.artifacts.manifest import MANIFEST_FILE, read_manifest
from paddock.artifacts.store import Store, open_store
from paddock.checkpoints.download import fetch
from paddock.checkpoints.hub import HubUnreachableError
from paddock.checkpoints.layout import AdapterSource, Source
from paddock.checkpoints.sentence_modules import kind_of_artifact
from paddock.errors import ArtifactError, PaddockError, UnavailableError
from paddock.quantize.build import (
    build,
    build_beside,
    check_built,
    check_ready_made,
    peak_memory_bytes,
)
from paddock.quantize.heads import store_head
from paddock.quantize.orders import ExportOrder, PreparedModel, PrepareOrder
from paddock.quantize.variants import choose_variant
from paddock.spec.heads import head_folder
from paddock.spec.model_folders import local_folder
from paddock.spec.progress import ReportJobEvent, ReportProgress, StageBegun
from paddock.spec.quantization import base_key, keys_needed
from paddock.telemetry import get_logger

log = get_logger(__name__)


def build_into_store(order: PrepareOrder, progress: ReportJobEvent) -> PreparedModel:
    node = Home(order.node_folder.expanduser())
    store = open_store(order.store, node.cache)
    folder = store.fetch(order.upload, progress) if order.upload else local_folder(order.model)
    try:
        if folder and head_folder(str(folder)):
            built, key, reused = store_head(folder, order, store, node, progress)
            return _describe(built, key, "it alone runs a trained head", reused=reused)
        if folder and (folder / MANIFEST_FILE).is_file():
            return _store_ready_made(folder, order, store, node, progress)
        with _hub_login(allowed=order.may_use_login):
            source = fetch(
                str(folder or order.model),
                revision=order.revision,
                base=order.base,
                ignores_adapter=order.ignores_adapter,
                token=order.token,
                backend=order.options.backend,
                is_trusted=not order.upload,
                owns_cache=order.may_use_login,
                note=node.note_download,
                progress=progress,
            )
        source = source.model_copy(update={"name": order.model})
        return _prepare(source, order, store, node, progress)
    except HubUnreachableError as error:
        if constants.HF_HUB_OFFLINE:
            raise
        raise UnavailableError(error.message) from None  # so that it is tried again
    except PaddockError as error:
        message = error.message
        if order.upload:  # its sender knows it by its name, and not by where the store put it
            message = message.replace(str(folder), order.model)
        if "HF_TOKEN" in message:
            message += " With `paddock submit`, give the token in --hf-token-file."
        raise type(error)(message, param=error.param) from None


def build_into_folder(order: ExportOrder, progress: ReportProgress) -> PreparedModel:
    backend = order.options.backend
    source = fetch(order.model, revision=order.revision, backend=backend, progress=progress)
    reason = choose_variant(source, order.options.model_copy(update={"merge": True})).reason
    build(source, order.out, order.options, progress)
    return _describe(order.out, str(order.out), reason, reused=False)


@contextmanager
def _hub_login(*, allowed: bool) -> Iterator[None]:
    """The Hub library sends the machine's own token wherever it is given none."""
    before = constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = before or not allowed
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = before


def _prepare(
    source: Source, order: PrepareOrder, store: Store, node: Home, progress: ReportJobEvent
) -> PreparedModel:
    options, variant = order.options, choose_variant(source, order.options)
    key, compared = (
        f"{source.revision}.{variant.name}",
        FolderStore(Home(node.comparisons).artifacts),
    )
    is_made = all(store.has(each) or compared.has(each) for each in keys_needed(key))
    needed = 0 if is_made else peak_memory_bytes(source, merges=bool(variant.why_merged))
    progress(StageBegun(stage="quantize", key=key, memory_bytes=needed))

    def build_once(name: str, make: Callable[[Path], object]) -> PreparedModel:
        with node.building(name):
            if not store.has(name) and (made := _intact(compared, name, progress)):
                # A folder store takes hard links, so each can delete its own and leave the other's.
                files = compared.index(name).files
                with node.gathered({file: made / file for file in files}) as links:
                    store.put(name, links, progress, move=True, known=files)
            if kept := _intact(store, name, progress):
                folders[name] = kept
                check_built(read_manifest(kept).info, options.max_kl)
                return _describe(kept, name, variant.reason, reused=True)
            with node.scratch() as scratch:
                make(out := scratch / "artifact")
                prepared = _describe(out, name, variant.reason, reused=False)
                if name == key:
                    progress(StageBegun(stage="upload", key=key))
                store.put(name, out, progress, move=True, known=read_manifest(out).files)
        return prepared

    folders: dict[str, Path] = {}  # of those that were in the store, since a fetch reads every byte
    if not isinstance(source, AdapterSource):
        return build_once(key, lambda out: build(source, out, options, progress))
    facts: dict[str, object] = {"base_model": source.base.name, "why_merged": variant.why_merged}
    if (base := base_key(key)) is None:
        prepared = build_once(key, lambda out: build(source, out, options, progress))
    else:
        shared = build_once(base, lambda out: build(source.base, out, options, progress))
        folder = folders.get(base) or store.fetch(base, progress)
        prepared = build_once(key, lambda out: build_beside(source, folder, out, options, progress))
        facts["base_bytes"] = shared.artifact_bytes
    return prepared.model_copy(update=facts)


def _store_ready_made(
    folder: Path, order: PrepareOrder, store: Store, node: Home, progress: ReportJobEvent
) -> PreparedModel:
    check_ready_made(folder)
    check_built(read_manifest(folder).info, order.options.max_kl)
    key = hashlib.sha256((folder / MANIFEST_FILE).read_bytes()).hexdigest()[:40] + ".given"
    progress(StageBegun(stage="upload", key=key))
    if not _intact(store, key, progress):
        # The key vouches for the files that the manifest lists, so no other goes with them.
        files = read_manifest(folder).files
        with node.gathered({name: folder / name for name in (MANIFEST_FILE, *files)}) as listed:
            store.put(key, listed, progress, known=files)
    return _describe(folder, key, "the artifact was made for it", reused=True)


def _intact(store: Store, key: str, progress: ReportProgress) -> Path | None:
    try:
        return store.fetch(key, progress) if store.has(key) else None
    except ArtifactError:
        log.warning("replacing a damaged artifact", artifact=key)
        return None


def _describe(folder: Path, artifact: str, reason: str, *, reused: bool) -> PreparedModel:
    manifest = read_manifest(folder)
    return PreparedModel(
        artifact=artifact,
        artifact_bytes=manifest.nbytes,
        kind=kind_of_artifact(folder),
        reason=reason,
        reused=reused,
        **manifest.info.model_dump(include=set(PreparedModel.model_fields)),
    )
