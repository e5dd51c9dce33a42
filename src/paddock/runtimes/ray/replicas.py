"""The server's side of one Serve application: a pool that follows it, and scales it on load."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from paddock.errors import PaddockError
from paddock.replica.client import ReplicaClient
from paddock.runtimes.pool import Pool
from paddock.runtimes.ray.link import Link
from paddock.runtimes.ray.messages import ApplicationView
from paddock.runtimes.ray.relay import NearEnd
from paddock.runtimes.scaling import Scaler
from paddock.spec.cluster import ModelReplicas, ReplicaReport
from paddock.spec.service import ServiceSpec
from paddock.telemetry import get_logger

PROBE_SECONDS = 1.0
DIRECT_SECONDS = 3.0  # to learn whether a replica's port can be reached without the relay

log = get_logger(__name__)


class ServeReplicas(Pool):
    def __init__(
        self,
        spec: ServiceSpec,
        link: Link,
        secret: str,
        target: int,
        hang_seconds: float,
        delete: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(spec.name, spec.autoscaling.target_ongoing_requests)
        self.spec = spec
        self.view = ApplicationView(replicas={})
        self.restarts = 0
        self._link = link
        self._secret = secret
        self._hang_seconds = hang_seconds
        self._delete = delete
        self._scaler = Scaler(spec.autoscaling, target, time.monotonic())
        self._refused = 0
        self._watchers: dict[str, asyncio.Task[None]] = {}

    @property
    def target(self) -> int:
        return self._scaler.target

    @property
    def available(self) -> bool:
        return not self.closed and (self.replica_count > 0 or self.failure is None)

    def count_refusal(self) -> None:
        self._refused += 1

    def report(self) -> ModelReplicas:
        replicas = tuple(
            ReplicaReport(
                state=replica.state,
                node=replica.node,
                ongoing_requests=self.members[key].ongoing if key in self.members else 0,
            )
            for key, replica in self.view.replicas.items()
        )
        return ModelReplicas(
            name=self.spec.name,
            target=self.target,
            min_replicas=self.spec.autoscaling.min_replicas,
            max_replicas=self.spec.autoscaling.most,
            replicas=replicas,
            waiting_for=self.obstacle,
        )

    def follow(self, view: ApplicationView) -> None:
        """Take in what Serve says now."""
        self.view = view
        self.note_failure(view.error["message"] if view.error else None)
        for key in self._watchers.keys() - view.replicas.keys():
            self._watchers.pop(key).cancel()
            if len(self._watchers) < (view.target or 0):
                self.restarts += 1
                log.error("replica lost", model=self.spec.name, replica=key)
        for key, replica in view.replicas.items():
            if replica.state == "stopping":
                self.set_aside(key)
            address = replica.said and replica.said.address
            if address and replica.state == "running" and key not in self._watchers:
                self._watchers[key] = asyncio.create_task(self._watch(key, address))

    def rescale(self) -> None:
        before, refused, self._refused = self.target, self._refused, 0
        # Until a replica has answered, the deployment itself is the request that waits.
        ongoing = self.take_peak() if self.has_answered else max(self.take_peak(), 1)
        self._scaler.observe(
            time.monotonic(), ongoing=ongoing, refused=refused, running=self.replica_count
        )
        if self.target != before:
            log.info("scaling", model=self.spec.name, replicas=self.target, was=before)

    async def let_go(self) -> None:
        """Stop using the replicas, and leave them running."""
        await super().close()
        watchers, self._watchers = list(self._watchers.values()), {}
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)

    async def close(self) -> None:
        if not self.closed:
            await self.let_go()
            await self._delete()

    async def _watch(self, key: str, address: tuple[str, int]) -> None:
        """Keep one replica in the pool, with a fresh status, for as long as Serve lists it."""
        client, relay = ReplicaClient(address, self._secret), None
        try:
            if self._link.is_remote and not await _answers(client, DIRECT_SECONDS):
                relay = NearEnd(partial(self._link.call, "relay"), address)
                await relay.open()
                client = ReplicaClient(relay.socket, self._secret)
            while True:
                try:
                    await asyncio.wait_for(client.status(), self._hang_seconds)
                except TimeoutError:
                    await self.remove(key)  # which lets its requests try another
                except PaddockError:
                    self.set_aside(key)  # a replica that drains refuses new calls, and no more
                else:
                    if self.view.replicas[key].state == "running":
                        self.add(key, client)
                await asyncio.sleep(PROBE_SECONDS)
        finally:
            await self.remove(key)
            if relay is not None:
                relay.close()


async def _answers(client: ReplicaClient, seconds: float) -> bool:
    with suppress(PaddockError, TimeoutError):
        await asyncio.wait_for(client.status(), seconds)
        return True
    return False
