"""One deployed submission: what it is, its replicas and its queue."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from paddock.backends.protocol import Backend
from paddock.errors import BusyError, UnavailableError
from paddock.fleet.residence import Residence
from paddock.fleet.traffic import Traffic
from paddock.spec.character import Recipe
from paddock.spec.deployment import BackendStatus
from paddock.spec.submission import Submission


@dataclass(frozen=True, kw_only=True)
class Listing:
    """What never changes about a submission."""

    name: str
    submission: Submission
    created: float = 0.0
    owner: str = "admin"
    internal: bool = True  # an admin submitted it
    listed: bool = True  # False for a reward model or a judge


class Deployment:
    def __init__(
        self,
        listing: Listing,
        residence: Residence,
        traffic: Traffic,
        *,
        max_queue: int,
        reward: "Deployment | None" = None,
    ) -> None:
        self.listing = listing
        self.name = listing.name
        self.submission = listing.submission
        self.model_repo = listing.submission.model_repo
        self.residence = residence
        self.reward = reward
        self.in_flight = 0  # running and waiting live requests
        self._traffic = traffic
        self._queue_a_replica = max_queue
        self._draining = False

    @property
    def backend(self) -> Backend:
        """It loads on demand. Use it inside `admit` or `background`."""
        return self.residence

    @property
    def reward_backend(self) -> Backend | None:
        return None if self.reward is None else self.reward.backend

    @property
    def status(self) -> BackendStatus:
        """Cached: reading it never waits for a replica, and never loads one."""
        return self.residence.latest_status

    @property
    def recipe(self) -> Recipe:
        return self.submission.fitted_to(self.status.info)

    @property
    def loaded(self) -> bool:
        return self.residence.service is not None

    @property
    def restarts(self) -> int:
        return service.restarts if (service := self.residence.service) else 0

    @property
    def available(self) -> bool:
        """An unloaded model is, since requests wait for it."""
        service = self.residence.service
        return (service is None or service.available) and not self._draining

    @property
    def max_queue(self) -> int:
        service = self.residence.service
        return self._queue_a_replica * max(service.replica_count if service else 0, 1)

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a place in the queue for a live request, or refuse at once."""
        self._refuse_if_draining()
        if self.in_flight >= self.max_queue:
            if service := self.residence.service:
                service.count_refusal()
            raise BusyError(
                f"{self.name} already has {self.max_queue} requests running or waiting. "
                "Try again shortly, or start the server with a larger --max-queue."
            )
        self.in_flight += 1
        try:
            with self.residence.in_use(), self._traffic.live.hold():
                yield
        finally:
            self.in_flight -= 1

    @asynccontextmanager
    async def background(self) -> AsyncIterator[None]:
        """Wait for live requests, though not for ever, and take no place in the queue."""
        async with self._traffic.background_turn():
            self._refuse_if_draining()
            with self.residence.in_use():
                yield

    async def load(self) -> None:
        """With its reward model, so that the next request waits for neither."""
        with self.residence.in_use():
            await self.residence.load()
            if self.reward is not None:
                await self.reward.load()

    async def unload(self) -> None:
        """Free its memory once nothing uses it. The next request loads it again."""
        while self.residence.users.count:
            await self.residence.users.idle.wait()
        await self.residence.unload()

    async def drain(self) -> None:
        """Admit nothing more, and wait for the requests that were admitted."""
        self._draining = True
        await self.residence.users.idle.wait()

    def _refuse_if_draining(self) -> None:
        if self._draining:
            raise UnavailableError(f"{self.name} is stopping and takes no new requests.")
