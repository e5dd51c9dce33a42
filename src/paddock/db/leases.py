"""Leases: at most one server does a named piece of work, and a dead server's are taken over."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from paddock.db.database import Database
from paddock.db.engines import database_time
from paddock.db.tables import LeaseRow
from paddock.errors import DatabaseUnavailableError

LEASE_SECONDS = 40.0
_SAFE_SHARE = 0.75  # of its term; a holder that has not renewed by then stops its work
_RENEWALS_A_TERM = 8
_RETRY_SECONDS = 0.2


class NotHeldError(Exception):
    """Someone else has the lease, or may have by now."""


class Leases:
    """One server's leases. They last for as long as `keep_renewing` runs."""

    def __init__(self, db: Database, seconds: float = LEASE_SECONDS) -> None:
        self.holder = secrets.token_hex(16)
        self._db = db
        self._seconds = seconds
        self._wanted: set[str] = set()
        self._deadlines: dict[str, asyncio.Timeout] = {}

    @asynccontextmanager
    async def hold(self, name: str, *, wait: bool = True) -> AsyncIterator[None]:
        """Raises `NotHeldError` if the lease is lost, or is taken and `wait` is false."""
        while (safe_until := await self._acquire(name)) is None:
            if not wait:
                raise NotHeldError(name)
            await asyncio.sleep(_RETRY_SECONDS)
        deadline = self._deadlines[name] = asyncio.timeout_at(safe_until)
        try:
            async with deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                raise NotHeldError(name) from None
            raise
        finally:
            del self._deadlines[name]
            self._wanted.remove(name)
            mine = delete(LeaseRow).filter_by(name=name, holder=self.holder)
            with suppress(DatabaseUnavailableError):  # it will expire
                await self._db.write(lambda session: session.execute(mine))

    def check(self, session: Session, name: str) -> None:
        """Call it in each write of the work, so that a holder who was frozen changes nothing."""
        if session.scalar(select(LeaseRow.holder).filter_by(name=name)) != self.holder:
            raise NotHeldError(name)

    def held_by_others(self, session: Session) -> set[str]:
        live = (LeaseRow.holder != self.holder) & (LeaseRow.expires > database_time(session))
        return set(session.scalars(select(LeaseRow.name).where(live)))

    async def inherit(self, dead_holder: str | None) -> None:
        """End the leases of a server that is known to be gone. None means every other server."""
        gone = LeaseRow.holder == dead_holder if dead_holder else LeaseRow.holder != self.holder
        await self._db.write(lambda session: session.execute(delete(LeaseRow).where(gone)))

    async def keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(self._seconds / _RENEWALS_A_TERM)
            if self._deadlines:
                with suppress(DatabaseUnavailableError):  # the deadlines stand
                    await self._renew()

    async def _acquire(self, name: str) -> float | None:
        def take(session: Session) -> bool:
            now, lease = database_time(session), session.get(LeaseRow, name)
            if lease is not None and lease.holder != self.holder and lease.expires > now:
                return False
            session.merge(LeaseRow(name=name, holder=self.holder, expires=now + self._seconds))
            return True

        if name in self._wanted:
            return None
        self._wanted.add(name)
        safe_until, taken = self._safe_until(), False
        try:
            taken = await self._db.write(take)
        finally:
            if not taken:
                self._wanted.remove(name)
        return safe_until if taken else None

    async def _renew(self) -> None:
        deadlines, safe_until = dict(self._deadlines), self._safe_until()

        def extend(session: Session) -> set[str]:
            mine = (LeaseRow.holder == self.holder) & LeaseRow.name.in_(deadlines)
            expires = database_time(session) + self._seconds
            session.execute(update(LeaseRow).where(mine).values(expires=expires))
            return set(session.scalars(select(LeaseRow.name).where(mine)))

        kept = await self._db.write(extend)
        for name, deadline in deadlines.items():
            if self._deadlines.get(name) is deadline and not deadline.expired():
                deadline.reschedule(safe_until if name in kept else 0)

    def _safe_until(self) -> float:
        return asyncio.get_running_loop().time() + self._seconds * _SAFE_SHARE
