"""Keeps background work out of the way of live work, which shares its cores."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

BACKGROUND_SHARE = 0.1  # of the time, however busy the server is
MIN_PATIENCE_SECONDS = 1.0
MAX_PATIENCE_SECONDS = 60.0


class Gauge:
    """Counts what is in progress."""

    def __init__(self) -> None:
        self.count = 0
        self.idle = asyncio.Event()
        self.busy = asyncio.Event()
        self.idle.set()

    @contextmanager
    def hold(self) -> Iterator[None]:
        self.count += 1
        self.idle.clear()
        self.busy.set()
        try:
            yield
        finally:
            self.count -= 1
            if self.count == 0:
                self.busy.clear()
                self.idle.set()


class Traffic:
    def __init__(self) -> None:
        self.live = Gauge()  # requests to any model, and submissions in the pipeline
        self._patience = MIN_PATIENCE_SECONDS

    async def lull(self, patience: float, lasting: float = 0.0) -> None:
        """Wait until there has been no live work for `lasting` seconds, or patience runs out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while True:
                    await self.live.idle.wait()
                    async with asyncio.timeout(lasting):
                        await self.live.busy.wait()

    @asynccontextmanager
    async def background_turn(self) -> AsyncIterator[None]:
        await self.lull(self._patience)
        began = time.monotonic()
        try:
            yield
        finally:
            earned = (time.monotonic() - began) * (1 / BACKGROUND_SHARE - 1)
            self._patience = min(max(earned, MIN_PATIENCE_SECONDS), MAX_PATIENCE_SECONDS)
