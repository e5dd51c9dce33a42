"""The `Runtime` of one machine."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from paddock.runtimes.loading import artifact_in_place, fetch_artifact
from paddock.runtimes.local.child import Child
from paddock.runtimes.local.job import run_in_child, start_child
from paddock.runtimes.local.replicas import Backoff, LocalReplicas, ReplicaProcess
from paddock.runtimes.manifests import to_yaml
from paddock.runtimes.placement import check_this_machine
from paddock.runtimes.protocol import (
    Job,
    Plain,
    Post,
    ReportWait,
    Runtime,
    on_change,
    unheard,
)
from paddock.spec.cluster import ClusterReport, NodeGroup, ResourceUse
from paddock.spec.deployment import Resources
from paddock.spec.service import ServiceSpec


class LocalRuntime(Runtime):
    on_this_machine = True

    def __init__(
        self,
        node_folder: Path = Path("~/.paddock"),
        *,
        hang_seconds: float = 60.0,
        backoff: Backoff | None = None,
    ) -> None:
        self.node_folder = node_folder
        self._hang_seconds = hang_seconds
        self._backoff = backoff or Backoff()
        self._started: list[LocalReplicas] = []
        self._ahead: dict[str, Child] = {}  # by the function that each has imported

    @asynccontextmanager
    async def expecting(self, job: Job[Any, Any]) -> AsyncIterator[None]:
        """Starts a process for the job's next run. If none comes, it ends with the block."""
        self._ahead[job.function] = await start_child(job.function, ahead=True)
        try:
            yield
        finally:
            if unused := self._ahead.pop(job.function, None):
                await unused.stop()

    async def start(self) -> None:
        psutil.cpu_percent()  # each reading covers the time since the last

    def describe(self, spec: ServiceSpec) -> str:
        replica = spec.model_dump(mode="json", include={"replica", "store"}, exclude_none=True)
        return to_yaml({"runtime": "local", **replica})

    async def deploy(self, spec: ServiceSpec, waiting: ReportWait = unheard) -> LocalReplicas:
        await asyncio.to_thread(check_this_machine, spec.resources)
        fetch = partial(fetch_artifact, spec, self.node_folder, on_change(waiting))
        if replica := artifact_in_place(spec, self.node_folder):
            process = await ReplicaProcess.start_during(fetch(), replica)
        else:
            process = await ReplicaProcess.start(replica := await fetch())
        replicas = LocalReplicas(replica, process, self._hang_seconds, self._backoff)
        self._started = [*(each for each in self._started if not each.closed), replicas]
        return replicas

    async def prune(self, keep: Collection[str]) -> None:
        """Children end with the server, so a restart finds none."""

    async def has_room(self, resources: Resources) -> bool:
        """The fleet's memory budget decides that here."""
        return True

    async def report(self) -> ClusterReport:
        cpus, memory = os.cpu_count() or 1, psutil.virtual_memory()
        total = {"CPU": cpus, "memory_mb": memory.total >> 20}
        used = {
            "CPU": round(cpus * psutil.cpu_percent() / 100, 1),
            "memory_mb": (memory.total - memory.available) >> 20,
        }
        return ClusterReport(
            runtime="local",
            nodes=(NodeGroup(node_type="this machine", healthy=1, resources=total),),
            resources=tuple(ResourceUse(name=n, used=used[n], total=total[n]) for n in total),
            models=tuple(each.report() for each in self._started if not each.closed),
        )

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._started))

    async def _run(self, call: Plain, post: Post, waiting: ReportWait, needs: Resources) -> Plain:
        await asyncio.to_thread(check_this_machine, needs)
        return await run_in_child(call, post, self._ahead.pop(call["function"], None))
