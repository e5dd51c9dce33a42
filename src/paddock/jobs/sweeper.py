"""Frees what no submission needs any more."""

import asyncio
import time

from sqlalchemy import ColumnElement, delete, exists, select
from sqlalchemy.orm import Session, aliased

from paddock.db.engines import database_time
from paddock.db.leases import NotHeldError
from paddock.db.submissions import ALIVE, set_status
from paddock.db.tables import LeaseRow, StoredRow, SubmissionRow
from paddock.jobs.site import Site


def submission_lease(id: str) -> str:
    return f"submission {id}"


def stored_lease(key: str) -> str:
    return f"stored {key}"


async def sweep(site: Site) -> None:
    if site.fleet.leaving:  # their requests may still need a reward model or an artifact
        return
    if any(await site.db.read(lambda session: (_ended(session), _unused_rewards(session)))):
        await site.db.write(_release)
    unused = select(StoredRow.key).where(_is_garbage())
    for key in await site.db.read(lambda session: session.scalars(unused).all()):
        try:
            await _delete(site, key)
        except NotHeldError:
            continue  # it is being written, or another server is deleting it


def _release(session: Session) -> None:
    for row in _unused_rewards(session):
        set_status(session, row, "torndown", "No submission uses it.")
    for row in _ended(session):
        row.artifact_key = row.upload_key = None


def _ended(session: Session) -> list[SubmissionRow]:
    """Those that hold files, and whose pipeline has stopped, so that it can store no more."""
    holding = SubmissionRow.artifact_key.is_not(None) | SubmissionRow.upload_key.is_not(None)
    rows = session.scalars(select(SubmissionRow).where(SubmissionRow.status.not_in(ALIVE), holding))
    leased = set(
        session.scalars(select(LeaseRow.name).where(LeaseRow.expires > database_time(session)))
    )
    return [row for row in rows if submission_lease(row.id) not in leased]


def _unused_rewards(session: Session) -> list[SubmissionRow]:
    user = aliased(SubmissionRow)
    used = exists().where(user.reward_id == SubmissionRow.id, user.status.in_(ALIVE))
    rewards = select(SubmissionRow).filter_by(purpose="reward")
    return list(session.scalars(rewards.where(SubmissionRow.status.in_(ALIVE), ~used)))


def _is_garbage() -> ColumnElement[bool]:
    columns = (SubmissionRow.artifact_key, SubmissionRow.upload_key)
    artifacts, uploads = (select(column).where(column.is_not(None)) for column in columns)
    unused = StoredRow.key.not_in(artifacts) & StoredRow.key.not_in(uploads)
    return unused & (StoredRow.keep_until < time.time())


async def _delete(site: Site, key: str) -> None:
    async with site.leases.hold(stored_lease(key), wait=False):
        still_garbage = (StoredRow.key == key) & _is_garbage()
        if await site.db.read(
            lambda session: session.scalar(select(exists().where(still_garbage)))
        ):
            await asyncio.to_thread(site.store.delete, key)
            await site.db.write(
                lambda session: session.execute(delete(StoredRow).filter_by(key=key))
            )
