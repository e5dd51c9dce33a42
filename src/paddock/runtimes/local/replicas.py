"""A model's one local replica, which is replaced when it dies or hangs."""

import asyncio
import secrets
import shutil
import time
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self

import psutil

from paddock.concurrency import race
from paddock.environment import COMPUTE, NETWORK, inherited
from paddock.errors import PaddockError, UnavailableError
from paddock.replica.client import ReplicaClient
from paddock.replica.step_watch import StepWatch
from paddock.runtimes.loading import REPLICA_VARIABLES
from paddock.runtimes.local.child import Child
from paddock.runtimes.replicas import ReplicaSet
from paddock.spec.cluster import ReplicaReport
from paddock.spec.deployment import BackendStatus, ReplicaSpec
from paddock.spec.service import ServiceSpec, load_seconds
from paddock.telemetry import get_logger

BUSY_PROBE_SECONDS = 0.25
STABLE_SECONDS = 60.0  # a replica that lived this long starts the back-off afresh
_ONLY = "local"  # its name among the members

log = get_logger(__name__)


class Backoff(NamedTuple):
    """Seconds before a restart. They double with each."""

    first: float = 0.5
    longest: float = 30.0


class ReplicaProcess(NamedTuple):
    child: Child
    socket: Path
    client: ReplicaClient

    @classmethod
    async def start(cls, spec: ReplicaSpec) -> Self:
        secret, seconds = secrets.token_hex(32), load_seconds(_size(spec.artifact))
        variables = inherited(*(NETWORK if spec.remote else COMPUTE)) | REPLICA_VARIABLES
        child = await Child.start(f"replica {spec.name}", "paddock.replica", variables)
        process = None
        try:
            child.order({"spec": spec.dump_with_secrets(), "secret": secret})
            async with asyncio.timeout(seconds):
                socket = Path((await child.receive())["socket"])
                process = cls(child, socket, ReplicaClient(socket, secret))
                await process.client.status()
        except BaseException as error:
            await (process or child).stop()
            if isinstance(error, TimeoutError):
                raise UnavailableError(
                    f"{spec.name} did not load within {seconds} s. "
                    "Check that the disk is answering and that the machine is not swapping."
                ) from None
            raise
        return process

    @classmethod
    async def start_during(cls, check: Awaitable[object], spec: ReplicaSpec) -> Self:
        """Returns only once `check` has passed. Its failure comes before the replica's own."""
        starting = asyncio.create_task(cls.start(spec))
        try:
            await check
            return await starting
        except BaseException:
            starting.cancel()
            (process,) = await asyncio.gather(starting, return_exceptions=True)
            if isinstance(process, ReplicaProcess):
                await process.stop()
            raise

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):  # it has ended, which its supervisor is about to hear
            times = psutil.Process(self.child.pid).cpu_times()
            return times.user + times.system
        return 0.0

    async def stop(self) -> None:
        shutil.rmtree(self.socket.parent, ignore_errors=True)
        await self.child.stop()


def _size(artifact: Path | None) -> int:
    with suppress(OSError):  # the replica will say what is wrong with it
        return sum(file.stat().st_size for file in artifact.iterdir()) if artifact else 0
    return 0


class LocalReplicas(ReplicaSet):
    """There is one, since more would only divide the same cores."""

    def __init__(
        self, spec: ReplicaSpec, process: ReplicaProcess, hang_seconds: float, backoff: Backoff
    ) -> None:
        super().__init__(ServiceSpec(replica=spec))
        self._process = process
        self._hang_seconds = hang_seconds
        self._backoff = backoff
        self._delay = backoff.first
        self.add(_ONLY, process.client)
        self._watchers[_ONLY] = asyncio.create_task(self._supervise())

    async def close(self) -> None:
        await super().close()
        await self._process.stop()

    def _describe(self) -> tuple[int, list[ReplicaReport]]:
        state: Literal["running", "starting"] = "running" if self.members else "starting"
        return 1, [ReplicaReport(state=state, ongoing_requests=self.requests.count)]

    async def _supervise(self) -> None:
        while True:
            born, child = time.monotonic(), self._process.child
            hang = asyncio.create_task(self._probe(self._hang_seconds))
            await race(child.wait(), hang)
            cause = await child.wait() if hang.cancelled() else hang.result()
            self.note_failure("The model's replica is restarting. Try again shortly.")
            self.note_crash(cause)
            self.remove(_ONLY)
            await self._process.stop()
            if time.monotonic() - born >= STABLE_SECONDS:
                self._delay = self._backoff.first
            self._log_error(f"replica {cause}", pid=child.pid, last_output=child.last_output)
            self._process = await self._start_again()
            self.restarts += 1
            self.note_failure(None)
            self.add(_ONLY, self._process.client)
            log.info("replica restarted", model=self.name, pid=self._process.child.pid)

    async def _start_again(self) -> ReplicaProcess:
        while True:
            await asyncio.sleep(self._delay)
            self._delay = min(2 * self._delay, self._backoff.longest)
            try:
                return await ReplicaProcess.start(self.spec.named(self.name).replica)
            except PaddockError as error:
                self._log_error("replica did not restart", cause=error.message)

    async def _probe(self, hang_seconds: float) -> str:
        """Keeps the status fresh. Returns, with the cause, when the replica hangs."""
        # It takes two misses, because one is also what a suspended front process sees on waking.
        misses, steps = 0, StepWatch(hang_seconds, self._process.cpu_seconds)
        while misses < 2:
            try:
                async with asyncio.timeout(hang_seconds / 2):
                    status = await self._status_when_reachable()
            except TimeoutError:
                misses += 1
                continue
            misses, load = 0, status.load
            if limit := steps.overrun(status):
                return f"hung: one step has run for more than {limit:g} s"
            if not self.closed:
                self.add(_ONLY, self._process.client)  # a failed call may have set it aside
            if not (load.running_sequences or load.waiting_sequences or load.kv_pages_in_use):
                with suppress(TimeoutError):
                    async with asyncio.timeout(hang_seconds / 4):
                        await self.requests.busy.wait()
            await asyncio.sleep(BUSY_PROBE_SECONDS)
        return f"hung: it gave no status for {hang_seconds:g} s"

    async def _status_when_reachable(self) -> BackendStatus:
        while True:
            with suppress(PaddockError):
                return await self._process.client.status()
            await asyncio.sleep(BUSY_PROBE_SECONDS)

    def _log_error(self, event: str, **fields: object) -> None:
        log.error(event, model=self.name, restart_in_seconds=self._delay, **fields)
