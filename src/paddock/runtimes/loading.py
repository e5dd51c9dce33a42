"""Brings a service's artifact to the node of a replica, loads it there, and warms it up."""

import asyncio
import threading
from pathlib import Path

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.store import Store, open_store
from paddock.backends.protocol import Backend, result_of
from paddock.runtimes.protocol import ReportWait, unheard
from paddock.spec.character import Conversation
from paddock.spec.deployment import ModelInfo, ReplicaSpec
from paddock.spec.progress import Progress
from paddock.spec.requests import (
    ChatPrompt,
    ClassifyRequest,
    EmbedRequest,
    GenerateRequest,
    Message,
    RerankRequest,
    TextPrompt,
)
from paddock.spec.sampling import Sampling
from paddock.spec.service import ServiceSpec

NODE_FOLDER = Path("~/.cache/paddock")  # on a cluster's nodes
CACHE_FOLDER = "cache"
# The engine's own threads need every core.
REPLICA_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


async def fetch_artifact(
    spec: ServiceSpec, node_folder: Path, doing: ReportWait = unheard
) -> ReplicaSpec:
    """The replica's spec, naming a verified folder on this node. Cancelling ends a download."""
    if spec.store is None:
        return spec.replica
    return await _fetch(spec, open_store(spec.store, node_folder / CACHE_FOLDER), doing)


def artifact_in_place(spec: ServiceSpec, node_folder: Path) -> ReplicaSpec | None:
    """What `fetch_artifact` will return, if it has only to verify it. Nothing is verified here."""
    store = open_store(spec.store, node_folder / CACHE_FOLDER) if spec.store else None
    if not isinstance(store, FolderStore):
        return None
    folders = {field: store.path(key) for field, key in _keys(spec.replica).items()}
    return spec.replica.model_copy(update=folders)


def _keys(replica: ReplicaSpec) -> dict[str, str]:
    keys = {"artifact": replica.artifact, "draft": replica.draft}
    return {field: str(key) for field, key in keys.items() if key}


async def _fetch(spec: ServiceSpec, store: Store, doing: ReportWait) -> ReplicaSpec:
    abandoned, loop = threading.Event(), asyncio.get_running_loop()

    def report(progress: Progress) -> None:
        if abandoned.is_set():
            raise asyncio.CancelledError
        tenths = 10 * progress.done // max(progress.total, 1)
        loop.call_soon_threadsafe(doing, f"Fetching the artifact ({10 * tenths}%)")

    try:
        folders = {
            field: await asyncio.to_thread(store.fetch, key, report)
            for field, key in _keys(spec.replica).items()
        }
    finally:
        abandoned.set()
    return spec.replica.model_copy(update=folders)


async def load_on_this_node(spec: ServiceSpec, node_folder: Path, doing: ReportWait) -> Backend:
    """In a cluster's replica. It comes back warm, since autoscaling may start it at any time."""
    from paddock.backends.choose import open_backend  # the server itself never loads an engine

    # It keeps its credentials for adapters, after the replica has dropped them from its variables.
    store = open_store(spec.store, node_folder / CACHE_FOLDER) if spec.store else None
    replica = await _fetch(spec, store, doing) if store else spec.replica
    doing("Loading the model")
    backend = await asyncio.to_thread(open_backend, replica, store.fetch if store else Path)
    if replica.remote is None:
        await warm_up(backend, (await backend.status()).info)
    return backend


async def warm_up(backend: Backend, info: ModelInfo) -> None:
    """Pays for the first reading of the weights, so that no user's request does."""
    if info.kind == "embedding":
        await result_of(backend, EmbedRequest(inputs=("A",)))
        return
    if info.kind == "reranker":
        await result_of(backend, RerankRequest(query="A", documents=("A",)))
        return
    if info.labels:
        await result_of(backend, ClassifyRequest(conversation=Conversation(), replies=("A",)))
        return
    chat = ChatPrompt(messages=(Message(role="user", content="A"),))
    request = GenerateRequest(
        prompt=TextPrompt(text="A") if info.capabilities.raw_completion else chat,
        sampling=Sampling(temperature=0),
        max_tokens=min(info.max_context - 2, 2),  # the prompt is a token, and perhaps a BOS
    )
    await result_of(backend, request)
