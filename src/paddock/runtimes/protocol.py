"""The seam between the platform and the place where its replicas and heavy jobs run."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from paddock.backends.protocol import Backend
from paddock.spec.base import Record
from paddock.spec.deployment import BackendStatus, ReplicaSpec
from paddock.spec.preparation import ReportProgress

Order = TypeVar("Order", bound=Record)
Result = TypeVar("Result", bound=Record)


@dataclass(frozen=True)
class Job(Generic[Order, Result]):
    """A function `(order, progress) -> result`, named so that the caller need not import it."""

    function: str  # "package.module:name"
    takes: type[Order]
    returns: type[Result]


class Service(Backend, Protocol):
    """One model's replicas, kept running until `close`."""

    @property
    def available(self) -> bool:
        """False while no replica can answer. Requests then raise `UnavailableError`."""

    @property
    def latest_status(self) -> BackendStatus:
        """What the replicas last reported. It never waits, and never wakes a model."""

    @property
    def restarts(self) -> int: ...


class Runtime(Protocol):
    """Failures are `PaddockError`s, of the class that the replica or the job raised."""

    async def deploy(self, spec: ReplicaSpec) -> Service:
        """Return once a replica answers. Failure or cancellation leaves nothing running."""

    async def run_job(
        self, job: Job[Order, Result], order: Order, progress: ReportProgress
    ) -> Result:
        """Run a job where its crash harms nothing else. Cancelling the task ends it."""

    async def close(self) -> None:
        """Close every service."""
