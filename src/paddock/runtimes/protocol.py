"""The seam between the platform and the place where its replicas and heavy jobs run."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from paddock.spec.base import Record
from paddock.spec.cluster import ClusterReport
from paddock.spec.deployment import Resources
from paddock.spec.progress import ReportJobEvent, read_job_event
from paddock.spec.service import ServiceSpec

if TYPE_CHECKING:  # a job's process imports this file, and talks to no replica
    from paddock.runtimes.replicas import ReplicaSet

Order = TypeVar("Order", bound=Record)
Result = TypeVar("Result", bound=Record)

Plain = dict[str, Any]
Post = Callable[[Plain], None]

ANY_NODE = Resources()

# Told what a slow start waits for, whenever that changes: "Waiting for a node with 1 GPU".
ReportWait = Callable[[str], None]


def unheard(reason: str) -> None:
    """The `ReportWait` of a caller that has nobody to tell."""


def on_change(waiting: ReportWait) -> ReportWait:
    """Passes a reason on only when it differs from the last."""
    return lru_cache(maxsize=1)(waiting)


@dataclass(frozen=True)
class Job(Generic[Order, Result]):
    """A function `(order, progress) -> result`, named so that the caller need not import it."""

    function: str  # "package.module:name"
    takes: type[Order]
    returns: type[Result]


class Runtime(Protocol):
    """Failures are `PaddockError`s, of the class that the replica or the job raised."""

    # If not, replicas and jobs see none of the server's files and use none of its memory.
    on_this_machine: bool = False
    node_folder: Path  # where a job may write, on any node. The job expands a `~` in it

    async def start(self) -> None:
        """Connect, before any other call."""

    def describe(self, spec: ServiceSpec) -> str:
        """What `deploy` would ask for, as YAML without secrets."""

    async def deploy(self, spec: ServiceSpec, waiting: ReportWait = unheard) -> "ReplicaSet":
        """Return once a replica answers. Failure or cancellation leaves nothing new running.

        Replicas of the same spec that this server left running before a restart are adopted.
        """

    async def prune(self, keep: Collection[str]) -> None:
        """Remove what this server left running before a restart, unless it has one of the keys."""

    async def run_job(
        self,
        job: Job[Order, Result],
        order: Order,
        progress: ReportJobEvent,
        waiting: ReportWait = unheard,
        resources: Resources = ANY_NODE,
    ) -> Result:
        """Run a job where its crash harms nothing else. Cancelling the task ends it.

        Resources that nothing can provide fail it at once, as they would `deploy`.
        """
        call = {
            "function": job.function,
            "takes": f"{job.takes.__module__}:{job.takes.__qualname__}",
            "argument": order.model_dump(mode="json"),
        }
        run = self._run(call, lambda event: progress(read_job_event(event)), waiting, resources)
        return job.returns.model_validate(await run)

    async def _run(self, call: Plain, post: Post, waiting: ReportWait, needs: Resources) -> Plain:
        """The same, on plain data that can travel to another process or node."""

    async def has_room(self, resources: Resources) -> bool:
        """Whether one more replica would start without waiting for a node."""

    async def report(self) -> ClusterReport: ...

    async def close(self) -> None:
        """Let go of every service. On a cluster that outlives the server, they keep running."""
