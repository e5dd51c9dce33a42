"""One set of weights in service. Every request to a model passes through its `call`."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from itertools import count

from paddock.concurrency import Activity, cancel_once
from paddock.errors import OutOfMemoryError, UnavailableError
from paddock.fleet.memory import MemoryBudget
from paddock.replica.client import ReplicaLostError
from paddock.runtimes.loading import warm_up
from paddock.runtimes.protocol import ReportWait, Runtime, unheard
from paddock.runtimes.replicas import DRAIN_SECONDS, ReplicaSet
from paddock.spec.deployment import BackendStatus, Load, ModelInfo
from paddock.spec.events import Started, ends_call
from paddock.spec.requests import Request, Yields
from paddock.spec.service import ServiceSpec

MAX_LOSSES = 3  # of replicas under one request, which may be what kills them


class LoadedModel:
    """A `Backend` that loads on demand, and is unloaded when its memory is needed.

    Submissions with the same `ServiceSpec.key` share one. Each admits its own requests.
    """

    def __init__(
        self, spec: ServiceSpec, runtime: Runtime, memory: MemoryBudget, estimated_bytes: int = 0
    ) -> None:
        self.spec = spec
        self.submissions: list[str] = []  # those that it serves, oldest first
        self.replicas: ReplicaSet | None = None  # None while it is not loaded
        self.info: ModelInfo | None = None  # from its last load
        self.nbytes = estimated_bytes
        self.pinned = False
        self.last_used = 0.0
        self.is_broken = False  # its last load failed
        self.on_crash: Callable[[str, str], None] = lambda id, cause: None
        self._runtime = runtime
        self._memory = memory
        self._users = Activity()
        self._listeners: list[ReportWait] = []
        self._loading: asyncio.Task[None] | None = None
        self._unloading: asyncio.Task[None] | None = None
        self._retiring: dict[ReplicaSet, asyncio.Task[None]] = {}
        self._closed = self._has_adapters = False

    @property
    def name(self) -> str:
        return self.submissions[0] if self.submissions else self.spec.name

    @property
    def idle(self) -> bool:
        return self.replicas is not None and self._users.count == 0

    @property
    def latest_status(self) -> BackendStatus:
        """Cached: reading it never waits for a replica, and never loads one."""
        if self.replicas is not None:
            return self.replicas.latest_status
        if self.info is None:
            raise UnavailableError(f"{self.name} has not been loaded yet.")
        return BackendStatus(info=self.info, load=Load())

    async def status(self) -> BackendStatus:
        return (await self.load()).latest_status

    async def call(self, request: Request[Yields]) -> AsyncGenerator[Yields, None]:
        """If its replica is lost, a request that has shown its caller nothing goes to another."""
        has_started = has_shown = False
        with self.in_use(), (replicas := await self.load()).requests.hold():
            if request.adapter and not self._has_adapters:
                await self._make_room_for_adapters(replicas.latest_status.info)
            for losses in count(1):
                replica = await replicas.choose(request.opening)
                held: list[Yields] = []  # what nobody is watching for, so that it can be retried
                try:
                    with replica.requests.hold():
                        async with aclosing(replica.client.call(request)) as events:
                            async for event in events:
                                if isinstance(event, Started):
                                    if not has_started:
                                        has_started = True
                                        yield event
                                elif request.is_watched or ends_call(event):
                                    has_shown = True
                                    for each in (*held, event):
                                        yield each
                                else:
                                    held.append(event)
                    return
                except ReplicaLostError:
                    replicas.set_aside(replica)
                    if has_shown or losses == MAX_LOSSES:
                        raise

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """It is not unloaded to make room meanwhile."""
        with self._users.hold():
            try:
                yield
            finally:
                self.last_used = time.monotonic()

    def attach(self, submission: str) -> None:
        self.submissions.append(submission)
        self._closed = False

    async def detach(self, submission: str) -> None:
        """The replicas go with the last submission."""
        self.submissions.remove(submission)
        if not self.submissions:
            await self.close()

    async def load(self, waiting: ReportWait = unheard) -> ReplicaSet:
        """Callers share one load, which goes on if they leave."""
        while self.replicas is None:
            if self._closed:
                raise UnavailableError(f"{self.name} has stopped.")
            if self._loading is None or self._loading.done():
                self._loading = asyncio.create_task(self._load())
                self._loading.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._listeners.append(waiting)
            try:
                with self.in_use():
                    await asyncio.wait([loading := self._loading])
            finally:
                self._listeners.remove(waiting)
            if not loading.cancelled():
                loading.result()
        return self.replicas

    async def roll_over(self) -> None:
        """Start new replicas and warm them, then move requests over while the old ones drain.

        After a failure or cancellation, the old ones still serve.
        """
        if (old := self.replicas) is None:
            return
        with self.in_use(), self._memory.lend(f"A second copy of {self.name}") as loan:
            try:
                await loan.grow(self.nbytes, beside=self)
            except OutOfMemoryError as error:
                raise OutOfMemoryError(
                    f"{error.message} `paddock deactivate` and then `redeploy` needs no copy."
                ) from None
            # The new replicas take the whole load at once, so there must be as many of them.
            as_many = {"initial_replicas": old.replica_count}
            scaling = self.spec.autoscaling.model_copy(update=as_many)
            new = await self._start(self.spec.model_copy(update={"autoscaling": scaling}))
        if self.replicas is not old:  # it was closed, or rolled over by someone else
            await new.close()
            return
        self.replicas = new
        new.restarts += old.restarts
        self._retiring[old] = asyncio.create_task(self._retire(old))

    async def unload(self) -> None:
        if self.replicas is not None:
            self._unloading = asyncio.create_task(self._unload(self.replicas, *self._retiring))
            for task in self._retiring.values():
                task.cancel()
            self.replicas, self._retiring = None, {}
        if self._unloading is not None:
            await asyncio.shield(self._unloading)

    async def unload_when_idle(self) -> None:
        while self._users.count:
            await self._users.idle.wait()
        await self.unload()

    async def stop_loading(self) -> None:
        """What is loaded stays so."""
        self._closed = True
        if self._loading is not None:
            cancel_once(self._loading)
            await asyncio.wait([self._loading])

    async def close(self) -> None:
        await self.stop_loading()
        if self._closed:  # unless a submission has come meanwhile
            await self.unload()

    async def _load(self) -> None:
        if self._unloading is not None:
            await asyncio.wait([self._unloading])
        started, has_room = [], False
        try:
            await self._memory.reserve(self, self.nbytes)
            has_room = True
            started.append(replicas := await self._start(self.spec))
            self.info = replicas.latest_status.info
            self.nbytes = self.info.memory_bytes or self.nbytes
            await self._memory.settle(self, self.nbytes)
        except BaseException as error:
            # Waiting in vain for busy models says nothing about this one.
            self.is_broken = has_room or isinstance(error, OutOfMemoryError)
            await self._unload(*started)
            raise
        self.replicas, self.is_broken, self._has_adapters = replicas, False, False

    async def _make_room_for_adapters(self, info: ModelInfo) -> None:
        nbytes = (info.memory_bytes or 0) + info.adapter_bytes
        try:
            await self._memory.settle(self, nbytes)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error.message} Or lower --adapter-memory-mb.") from None
        self.nbytes, self._has_adapters = nbytes, True

    async def _start(self, spec: ServiceSpec) -> ReplicaSet:
        replicas = await self._runtime.deploy(spec.named(self.name), self._tell)
        replicas.submissions, replicas.on_crash = self.submissions, self.on_crash
        try:
            await warm_up((await replicas.choose(None)).client, replicas.latest_status.info)
        except BaseException:
            await replicas.close()
            raise
        return replicas

    def _tell(self, reason: str) -> None:
        for listener in self._listeners:
            listener(reason)

    async def _retire(self, old: ReplicaSet) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                await old.requests.idle.wait()
        await asyncio.shield(old.close())
        del self._retiring[old]

    async def _unload(self, *sets: ReplicaSet) -> None:
        try:
            await asyncio.gather(*(replicas.close() for replicas in sets))
        finally:
            self._memory.release(self)
