"""Brings a service's artifact to the node where a replica is about to load it."""

import asyncio
import threading
from pathlib import Path

from paddock.artifacts.store import open_store
from paddock.spec.deployment import ReplicaSpec
from paddock.spec.preparation import Progress
from paddock.spec.service import ServiceSpec

CACHE_FOLDER = "cache"


async def fetch_artifact(spec: ServiceSpec, node_folder: Path) -> ReplicaSpec:
    """The replica's spec, naming a verified folder on this node. Cancelling ends a download."""
    if spec.store is None or spec.replica.artifact is None:
        return spec.replica
    store = open_store(spec.store, node_folder / CACHE_FOLDER)
    abandoned = threading.Event()

    def stop_if_abandoned(progress: Progress) -> None:
        if abandoned.is_set():
            raise asyncio.CancelledError

    try:
        folder = await asyncio.to_thread(store.fetch, str(spec.replica.artifact), stop_if_abandoned)
    finally:
        abandoned.set()
    return spec.replica.model_copy(update={"artifact": folder})
