"""Makes one artifact of the frozen models that a head reads, and of the head itself."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from paddock.artifacts.home import Home
from paddock.artifacts.manifest import CONFIG_FILE, MANIFEST_FILE, read_manifest
from paddock.artifacts.reader import Artifact
from paddock.artifacts.store import Store
from paddock.artifacts.writer import ArtifactWriter
from paddock.backends.heads.features import (
    CLASSIFIER_CONFIG_FILE,
    CLASSIFIER_VOCABULARY_FILE,
    graph_read,
)
from paddock.backends.heads.head import Head
from paddock.checkpoints.download import fetch
from paddock.checkpoints.hub import HubUnreachableError, Snapshot, cached_snapshot
from paddock.checkpoints.layout import SINGLE_FILE
from paddock.checkpoints.reader import Checkpoint
from paddock.engine.architectures import build_graph
from paddock.engine.cpu.bert import BertConfig, encode_bert
from paddock.engine.graph import Linear
from paddock.errors import ArtifactError, CheckpointError, ForbiddenError
from paddock.quantize.build import build, check_ready_made
from paddock.quantize.native import QUANTIZER_VERSION
from paddock.quantize.orders import PrepareOrder
from paddock.spec.heads import Backbone, Frozen
from paddock.spec.model_folders import local_folder
from paddock.spec.progress import ReportJobEvent, ReportProgress, StageBegun
from paddock.spec.quantization import BuildOptions

_VOCABULARY_FILE = "vocab.txt"
_CLASSIFIER_FILES = (CONFIG_FILE, _VOCABULARY_FILE, SINGLE_FILE)
_BUILDING_BYTES = 768 * 2**20  # for a base of the default's size


def store_head(
    folder: Path, order: PrepareOrder, store: Store, node: Home, progress: ReportJobEvent
) -> tuple[Path, str, bool]:
    """The stored artifact's folder, its key, and whether it was there already."""
    if not order.may_use_login:  # its card may name any folder on the server
        raise ForbiddenError("It takes the admin role to serve a trained head.")
    head = Head.read(folder)
    digest = hashlib.sha256(b"".join(head.files().values())).hexdigest()[:40]
    key = f"{digest}.head-v{QUANTIZER_VERSION}"
    needed = 0 if store.has(key) else _BUILDING_BYTES
    progress(StageBegun(stage="quantize", key=key, memory_bytes=needed))
    with node.building(key), node.scratch() as scratch:
        with suppress(ArtifactError):  # a damaged one is replaced
            if store.has(key):
                return store.fetch(key, progress), key, True
        out, threads = scratch / "artifact", order.options.threads
        build_backbone(head.card, out, node, threads, progress, head.files())
        progress(StageBegun(stage="upload", key=key))
        store.put(key, out, progress, move=True, known=read_manifest(out).files)
    return store.fetch(key, progress), key, False


def build_backbone(
    backbone: Backbone,
    out: Path,
    node: Home,
    threads: int | None,
    progress: ReportProgress,
    files: Mapping[str, bytes] = {},
) -> Backbone:
    """Returns the backbone with the revisions that were used. `files` go into the artifact too."""
    with node.scratch() as scratch, ArtifactWriter(out) as writer:
        base = _native(backbone.base, scratch / "base", node, threads, progress)
        graph = graph_read(build_graph(base.config))
        names = [each.table for each in graph.embeddings]
        names += (name for op in graph.ops for name, _ in op.vectors())
        names += (op.name for op in graph.ops if isinstance(op, Linear))
        for name in dict.fromkeys(names):
            writer.add_tensor(name, base.tensors[name])
        writer.add_text_files(base.folder, base.config)
        used = {"base": Frozen(model=backbone.base.model, revision=base.info.revision)}
        if backbone.classifier:
            used["classifier"] = _add_classifier(backbone.classifier, writer, node, progress)
        for name, data in files.items():
            writer.add_file(name, data)
        writer.commit(base.info)
    return backbone.model_copy(update=used)


def _native(
    base: Frozen, out: Path, node: Home, threads: int | None, progress: ReportProgress
) -> Artifact:
    """A checkpoint is built at 8 bits on the CPU, so that a head meets the same states again."""
    if (folder := local_folder(base.model)) and (folder / MANIFEST_FILE).is_file():
        check_ready_made(folder)
        info = (artifact := Artifact(folder)).info
        if info.backend != "native" or base.revision not in (None, info.revision):
            raise CheckpointError(
                f"{folder} is not a native artifact, or not the one that the head was trained on. "
                "Train the head again, and name a checkpoint as its --base."
            )
        return artifact
    source = fetch(
        base.model,
        revision=base.revision,
        backend="native",
        note=node.note_download,
        progress=progress,
    )
    build(source, out, BuildOptions(backend="native", devices=("cpu",), threads=threads), progress)
    return Artifact(out)


def _add_classifier(
    wanted: Frozen, writer: ArtifactWriter, node: Home, progress: ReportProgress
) -> Frozen:
    folder, revision = local_folder(wanted.model), None
    if folder is None:
        folder = _download(wanted, node, progress)
        revision = folder.name
    checkpoint = Checkpoint(folder)
    try:
        config = BertConfig.model_validate(checkpoint.config)
        vocabulary = (folder / _VOCABULARY_FILE).read_bytes()
    except (ValidationError, OSError):
        raise CheckpointError(
            f"{wanted.model} is not a BERT classifier with a {_VOCABULARY_FILE}. Name one that is."
        ) from None
    for name, tensor in encode_bert(config, lambda name: checkpoint.read(name).astype(np.float32)):
        writer.add_tensor(name, tensor)
    writer.add_file(CLASSIFIER_CONFIG_FILE, json.dumps(checkpoint.config).encode())
    writer.add_file(CLASSIFIER_VOCABULARY_FILE, vocabulary)
    return Frozen(model=wanted.model, revision=revision)


def _download(wanted: Frozen, node: Home, progress: ReportProgress) -> Path:
    revision = wanted.revision or "main"
    try:
        snapshot = Snapshot(wanted.model, revision, None, node.note_download)
    except HubUnreachableError:
        cached = cached_snapshot(wanted.model, revision)
        if cached and all((cached / name).is_file() for name in _CLASSIFIER_FILES):
            return cached
        raise
    snapshot.download(_CLASSIFIER_FILES, progress)
    snapshot.remember()
    return snapshot.folder
