"""Lets a loop sleep for as long as nothing is written."""

import asyncio
import math
import time
from contextlib import suppress

from paddock.db.database import Database
from paddock.errors import DatabaseUnavailableError

POLL_SECONDS = 1.0  # how soon a write is seen that nobody announced, such as another server's


class Changes:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._woken = asyncio.Event()
        self._seen: object = None

    def wake(self) -> None:
        self._woken.set()

    async def wait(self, patience: float = math.inf) -> None:
        """Until `wake`, a write since it last returned, an outage, or the end of its patience."""
        deadline = time.monotonic() + patience
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._woken.wait()
            is_due = self._woken.is_set() or time.monotonic() >= deadline
            self._woken.clear()
            before, self._seen = self._seen, None
            with suppress(DatabaseUnavailableError):
                self._seen = await self._db.version()
            if is_due or self._seen is None or self._seen != before:
                return
