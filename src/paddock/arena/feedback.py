"""Thumbs up or down on a submission, with a comment."""

import time

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from paddock.arena.voters import Allowance, voter_of
from paddock.db.arena import FeedbackRow
from paddock.db.database import Database
from paddock.db.submissions import find
from paddock.spec.arena import Feedback, FeedbackRequest, FeedbackSummary
from paddock.spec.arena_options import ArenaOptions
from paddock.spec.people import Caller

NEWEST_SHOWN = 100


class FeedbackBook:
    def __init__(self, db: Database, options: ArenaOptions) -> None:
        self._db = db
        self._allowance = Allowance(options.votes_per_minute, "pieces of feedback")

    async def add(self, id: str, request: FeedbackRequest, caller: Caller) -> Feedback:
        voter = voter_of(caller, request.user_id)
        self._allowance.spend(voter)
        texts = request.model_dump(include={"comment", "reply"})
        row = FeedbackRow(
            voter=voter, created=time.time(), thumbs_up=request.thumbs_up, texts=texts
        )

        def store(session: Session) -> None:
            row.submission_id = find(session, id).id
            session.add(row)

        await self._db.write(store)
        return _describe(row)

    async def summary(self, id: str, caller: Caller, *, skip: int = 0) -> FeedbackSummary:
        """Anyone may see the counts. The comments are for its owner and the admins."""

        def read(session: Session) -> FeedbackSummary:
            owner, counts = find(session, id).owner, thumbs(session, id)
            may_read = caller.is_admin or (caller.user, caller.role) == (owner, "developer")
            query = select(FeedbackRow).filter_by(submission_id=id)
            query = query.order_by(FeedbackRow.number.desc()).offset(skip).limit(NEWEST_SHOWN)
            return FeedbackSummary(
                submission_id=id,
                thumbs_up=counts.get((id, True), 0),
                thumbs_down=counts.get((id, False), 0),
                feedback=tuple(map(_describe, session.scalars(query))) if may_read else (),
            )

        return await self._db.read(read)


def thumbs(session: Session, id: str | None = None) -> dict[tuple[str, bool], int]:
    """Counts, by submission and whether the thumb is up."""
    keys = (FeedbackRow.submission_id, FeedbackRow.thumbs_up)
    query = select(*keys, func.count()).group_by(*keys)
    rows = session.execute(query if id is None else query.where(FeedbackRow.submission_id == id))
    return {(submission, up): count for submission, up, count in rows}


def _describe(row: FeedbackRow) -> Feedback:
    fields = {"thumbs_up": row.thumbs_up, "timestamp": row.created}
    return Feedback.model_validate(row.texts | fields)
