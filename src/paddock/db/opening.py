"""Opens the database for a server, and ends the leases of the server that it replaces."""

import asyncio
import fcntl
import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import TextIO

from sqlalchemy import URL, inspect

from paddock.db.database import Database
from paddock.db.engines import parse_url, sqlite_file
from paddock.db.leases import Leases
from paddock.db.tables import SubmissionRow
from paddock.errors import ConfigurationError


@asynccontextmanager
async def open_database(
    given_url: str | None, home: Path
) -> AsyncIterator[tuple[Database, Leases]]:
    url = parse_url(given_url, home)
    file = sqlite_file(url)
    async with AsyncExitStack() as stack:
        db = stack.enter_context(closing(Database(url)))
        leases = Leases(db)
        try:
            if file is None:
                seat = stack.enter_context(_first_free_seat(home))
                predecessor = _swap_name(seat, leases.holder) or "nobody"
            else:
                stack.enter_context(_only_seat(file))
                predecessor = None
        except OSError as error:
            raise ConfigurationError(
                f"Cannot write {error.filename or home}: {error.strerror}. "
                "Put that right, or choose another --home or --database-url."
            ) from error
        await db.migrate()
        await leases.inherit(predecessor)
        renewing = asyncio.create_task(leases.keep_renewing())
        stack.callback(renewing.cancel)
        yield db, leases


@contextmanager
def existing_database(url: URL) -> Iterator[Database]:
    """For a command that reads it, beside a running server or not. Nothing is migrated."""
    file = sqlite_file(url)
    with closing(Database(url)) as db:
        if is_ours := file is None or file.is_file():
            with db.reading() as session:
                is_ours = inspect(session.connection()).has_table(SubmissionRow.__tablename__)
        if not is_ours:
            raise ConfigurationError(
                f"No Paddock server has used {file or 'that database'}. Give the --home, --config "
                "or --database-url that the server has."
            )
        yield db


def _only_seat(file: Path) -> TextIO:
    file.touch(mode=0o600)  # it holds secrets; SQLite gives its other files the same mode
    if (seat := _take(file.with_name(f"{file.name}.lock"))) is None:
        raise ConfigurationError(
            f"Another Paddock server is using {file}. Send it models with `paddock submit`, or "
            "give this one another --home. Servers can share a PostgreSQL --database-url."
        )
    return seat


def _first_free_seat(home: Path) -> TextIO:
    """Its last holder is certainly dead, so nobody need wait for those leases to expire."""
    (home / "locks").mkdir(exist_ok=True)
    paths = (home / "locks" / f"server-{number}.lock" for number in itertools.count())
    return next(filter(None, map(_take, paths)))


def _take(path: Path) -> TextIO | None:
    """The kernel drops the lock however its holder ends."""
    seat = path.open("a+", encoding="ascii", errors="ignore")
    try:
        fcntl.flock(seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        seat.close()
        return None
    return seat


def _swap_name(seat: TextIO, holder: str) -> str:
    seat.seek(0)
    before = seat.read(len(holder))
    seat.truncate(0)
    seat.write(holder)
    seat.flush()
    return before if before.isalnum() else ""
