"""The database says what should be running, and this makes it so. Recovery is the same path."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from sqlalchemy.orm import Session

from paddock.concurrency import call_off, cancel_once
from paddock.db.database import Changes, Database
from paddock.db.leases import Leases, NotHeldError
from paddock.errors import PaddockError
from paddock.telemetry import get_logger
from paddock.work.fleet_sync import FleetSync

Result = TypeVar("Result")
Work = Callable[[], Awaitable[None]]

REST_SECONDS = 5.0  # after work fails for a cause that it could not record
_SETTLED_SECONDS = 30.0  # between passes while nothing is written, and no work is outstanding

log = get_logger(__name__)


class Outstanding(NamedTuple):
    """Work that the database asks for. It runs on the server that gets its lease."""

    lease: str
    run: Work
    not_before: float = 0.0


class Reconciler:
    """Features give it their work, and it knows none of them."""

    def __init__(self, db: Database, leases: Leases, fleet_sync: FleetSync) -> None:
        self.followers: list[Work] = [fleet_sync.refresh]  # they copy the database into memory
        # Each of these runs after a pass, unless it still runs from an earlier one.
        self.chores: dict[str, Work] = {"tidy": fleet_sync.tidy, "mend": fleet_sync.mend}
        self._db = db
        self._leases = leases
        self._fleet_sync = fleet_sync
        self._changes = Changes(db)
        self._crews: dict[_Crew, Callable[[Session], list[Outstanding]]] = {}
        self._chore_crew = _Crew(sys.maxsize, lambda: None)
        self._settled = False

    def add_crew(self, find_work: Callable[[Session], list[Outstanding]], size: int) -> None:
        """At most `size` pieces of that work run at once, and the first go first."""
        self._crews[_Crew(size, self.wake)] = find_work

    def wake(self) -> None:
        self._changes.wake()

    async def apply(self) -> None:
        """After a change to the database: it holds for requests from now on."""
        self.wake()
        await self._fleet_sync.refresh()

    async def commit(self, change: Callable[[Session], Result]) -> Result:
        result = await self._db.write(change)
        await self.apply()
        return result

    async def run(self) -> None:
        """Until it is cancelled, which leaves unfinished work for the next server."""
        try:
            self.wake()
            while True:
                self._settled = False
                await _survive("reconcile", self._pass)
                await self._changes.wait(_SETTLED_SECONDS if self._settled else 0)
        finally:
            await self.stop_working()

    async def stop_working(self) -> None:
        """From now on only the followers run."""
        await asyncio.gather(*(crew.dismiss() for crew in (*self._crews, self._chore_crew)))

    async def _pass(self) -> None:
        def read(session: Session) -> tuple[dict[_Crew, list[Outstanding]], set[str]]:
            found = {crew: find_work(session) for crew, find_work in self._crews.items()}
            return found, self._leases.held_by_others(session)

        found, taken = await self._db.read(read)
        for refresh in self.followers:
            await refresh()
        for crew, backlog in found.items():
            due = (each for each in backlog if each.not_before <= time.time())
            crew.assign({e.lease: partial(self._do, e) for e in due if e.lease not in taken})
        is_busy = self._fleet_sync.is_draining or self._chore_crew.busy
        self._settled = not (is_busy or any(found.values()))
        self._chore_crew.assign(self.chores)

    async def _do(self, work: Outstanding) -> None:
        async with self._leases.hold(work.lease, wait=False):
            await work.run()


class _Crew:
    """Named pieces of work that run side by side."""

    def __init__(self, size: int, on_end: Callable[[], None]) -> None:
        self._size = size
        self._on_end = on_end
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def busy(self) -> bool:
        return not all(task.done() for task in self._tasks.values())

    def assign(self, wanted: Mapping[str, Work]) -> None:
        """Start what there is room for, in order, and call off what is no longer wanted."""
        self._tasks = {name: task for name, task in self._tasks.items() if not task.done()}
        for name, task in self._tasks.items():
            if name not in wanted:
                cancel_once(task)
        for name, work in wanted.items():
            if name not in self._tasks and len(self._tasks) < self._size:
                self._tasks[name] = asyncio.create_task(_survive(name, work))
                self._tasks[name].add_done_callback(lambda _: self._on_end())

    async def dismiss(self) -> None:
        """For good."""
        self._size = 0
        await call_off(*self._tasks.values())


async def _survive(name: str, work: Work) -> None:
    try:
        with suppress(NotHeldError):
            await work()
        return
    except PaddockError as error:
        log.error("work will be tried again", work=name, cause=error.message)
    except Exception as error:
        log.error("unexpected failure", work=name, exc_info=error)
    await asyncio.sleep(REST_SECONDS)
