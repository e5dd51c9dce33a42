"""PostgreSQL as it may be set up by someone else."""

import asyncio
import threading

import pytest
from sqlalchemy import func, select, text

from paddock.db import engines
from paddock.db.opening import open_database
from paddock.db.tables import StoredRow
from paddock.errors import ConfigurationError
from tests.support.scripted_front import wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.programs]


def add(session, key):
    session.add(StoredRow(key=key))


def count(session):
    return session.scalar(select(func.count()).select_from(StoredRow))


async def test_a_postgresql_that_is_too_old_is_refused(postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "_OLDEST_POSTGRESQL", 99)
    with pytest.raises(ConfigurationError, match="Upgrade it to 99 or newer"):
        async with open_database(postgres.new_url(), tmp_path):
            pass


async def test_a_transaction_pooler_may_stand_between(postgres, tmp_path):
    with postgres.pooled(postgres.new_url()) as url:
        async with open_database(url, tmp_path) as (db, _):
            for number in range(1, 13):  # psycopg would prepare a statement at its sixth use
                before = await db.version()
                await db.write(add, str(number))
                assert await db.read(count) == number
                assert await db.version() != before


@pytest.mark.parametrize("how", [{"client_encoding": "LATIN1"}, {"encoding": "SQL_ASCII"}])
async def test_any_text_is_kept_whatever_the_default_encoding(postgres, tmp_path, how):
    async with open_database(postgres.new_url(**how), tmp_path) as (db, _):
        await db.write(add, "\u732b \U0001f642")
        assert await db.read(lambda s: s.scalar(select(StoredRow.key))) == "\u732b \U0001f642"


async def test_a_database_that_cannot_hold_all_text_is_refused(postgres, tmp_path):
    with pytest.raises(ConfigurationError, match=r"LATIN1.*--encoding UTF8"):
        async with open_database(postgres.new_url(encoding="LATIN1"), tmp_path):
            pass


async def test_a_writer_that_waited_sees_the_last_whatever_the_default_isolation(
    postgres, tmp_path
):
    url, has_lock = (
        postgres.new_url(default_transaction_isolation="serializable"),
        threading.Event(),
    )

    def add_once_the_other_waits(session):
        add(session, "first")
        has_lock.set()
        wait_until(lambda: session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted")))

    async with open_database(url, tmp_path) as (one, _), open_database(url, tmp_path) as (other, _):
        first = asyncio.create_task(one.write(add_once_the_other_waits))
        await asyncio.to_thread(has_lock.wait)
        assert await other.write(count) == 1
        await first
