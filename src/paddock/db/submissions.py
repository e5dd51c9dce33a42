"""The reads and changes of a submission that several callers share. Each needs a transaction."""

import re
import time
from datetime import UTC, datetime

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from paddock.db.json_columns import field_of
from paddock.db.tables import LogRow, SecretRow, StageRow, SubmissionRow
from paddock.errors import ModelNotFoundError
from paddock.spec.records import LogLevel, Status, StatusChange
from paddock.spec.submission import MAX_ID_LENGTH, slugify, submission_id
from paddock.telemetry import printable

HUB_TOKEN = "hub token"
REMOTE_KEY = "remote key"
ALIVE = ("pending", "deployed", "inactive")
# What came as an upload cannot be fetched again, so a failure does not free it.
KEEPS_FILES = SubmissionRow.status.in_(ALIVE) | (
    (SubmissionRow.status == "failed")
    & field_of(SubmissionRow.spec, "upload").as_string().is_not(None)
)
MAX_ENTRY_LENGTH = 4000

_ID = re.compile(rf"[a-z0-9_-]{{1,{MAX_ID_LENGTH}}}")


def find(session: Session, id: str) -> SubmissionRow:
    row = session.get(SubmissionRow, id) if _ID.fullmatch(id) else None
    if row is None:
        raise ModelNotFoundError(f"No submission has the id {id[:200]!r}. `paddock list` has them.")
    return row


def insert(session: Session, row: SubmissionRow, name: str, *, keep_end: bool = False) -> None:
    """Give a new row its id, which comes from `name`, and its place in the order."""
    row.slug, row.created, row.history = slugify(name), time.time(), []
    row.number = (session.scalar(select(func.max(SubmissionRow.number))) or 0) + 1
    earlier = select(func.count()).where(SubmissionRow.slug == row.slug)
    version = (session.scalar(earlier) or 0) + 1
    # Two long names may share a cut slug and a hash.
    while session.get(SubmissionRow, id := submission_id(name, version, keep_end=keep_end)):
        version += 1
    row.id, row.status = id, "pending"
    names = (id, row.spec["model_name"], row.spec.get("model_repo"), row.owner)
    row.search_text = "\n".join(map(searchable, filter(None, names)))
    session.add(row)
    session.flush()


def set_status(session: Session, row: SubmissionRow, status: Status, reason: str) -> None:
    reason = clean(reason)
    row.status = status
    row.history = [
        *row.history,
        StatusChange(timestamp=datetime.now(UTC), status=status, reason=reason),
    ]
    add_log(session, row.id, f"{status}: {reason}", "ERROR" if status == "failed" else "INFO")
    if status not in ALIVE:
        row.pinned_by = None
        session.execute(delete(SecretRow).filter_by(submission_id=row.id))


def reactivate(session: Session, row: SubmissionRow, reason: str) -> None:
    """An inactive submission serves again, or goes on with its pipeline."""
    if row.status == "inactive":
        set_status(session, row, "deployed" if row.proven else "pending", reason)


def add_log(
    session: Session, id: str, entry: str, level: LogLevel = "INFO", stage: str | None = None
) -> None:
    session.add(
        LogRow(
            submission_id=id, timestamp=time.time(), level=level, stage=stage, entry=clean(entry)
        )
    )


def stages_of(session: Session, id: str) -> list[StageRow]:
    query = select(StageRow).filter_by(submission_id=id).order_by(StageRow.position)
    return list(session.scalars(query))


def secret(session: Session, id: str, name: str) -> str | None:
    return session.scalar(select(SecretRow.value).filter_by(submission_id=id, name=name))


def searchable(text: str) -> str:
    """The case is folded here, since SQLite would fold ASCII alone."""
    return clean(text).casefold()


def clean(text: str) -> str:
    """Safe to show, and to store: PostgreSQL takes no NUL and no lone surrogate."""
    return printable(text)[:MAX_ENTRY_LENGTH]
