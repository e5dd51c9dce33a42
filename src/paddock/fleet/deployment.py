"""One deployed model: its names, its replicas and its queue."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from paddock.backends.protocol import Backend
from paddock.errors import BusyError, UnavailableError
from paddock.runtimes.protocol import Service
from paddock.spec.deployment import BackendStatus


class Deployment:
    def __init__(
        self,
        name: str,
        model_repo: str,
        service: Service,
        *,
        max_queue: int,
        aliases: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.model_repo = model_repo
        self.aliases = aliases
        self.max_queue = max_queue
        self.created = int(time.time())
        self.in_flight = 0  # running and waiting requests
        self._service = service
        self._draining = False
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def backend(self) -> Backend:
        return self._service

    @property
    def status(self) -> BackendStatus:
        """Cached: reading it never waits for a replica."""
        return self._service.latest_status

    @property
    def restarts(self) -> int:
        return self._service.restarts

    @property
    def available(self) -> bool:
        return self._service.available and not self._draining

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a place in the queue, or refuse at once."""
        if self._draining:
            raise UnavailableError(f"{self.name} is stopping and takes no new requests.")
        if self.in_flight >= self.max_queue:
            raise BusyError(
                f"{self.name} already has {self.max_queue} requests running or waiting. "
                "Try again shortly, or start the server with a larger --max-queue."
            )
        self.in_flight += 1
        self._idle.clear()
        try:
            yield
        finally:
            self.in_flight -= 1
            if self.in_flight == 0:
                self._idle.set()

    async def drain(self) -> None:
        """Admit nothing more, and wait for the requests that were admitted."""
        self._draining = True
        await self._idle.wait()
