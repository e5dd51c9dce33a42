"""Thumbs up or down on a model's replies, with a comment."""

import hashlib
import time
from collections.abc import Sequence
from functools import partial

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from paddock.aliases.canaries import Canaries
from paddock.arena.voters import Allowance, Pseudonyms
from paddock.db.database import Database
from paddock.db.json_columns import field_of
from paddock.db.submissions import find
from paddock.db.tables import AliasChangeRow, AliasRow, FeedbackRow
from paddock.errors import ConflictError, RouteNotFoundError
from paddock.fleet.fleet import Fleet
from paddock.spec.arena import (
    ArenaOptions,
    Feedback,
    FeedbackKind,
    FeedbackRequest,
    FeedbackSummary,
)
from paddock.spec.keys import Caller
from paddock.spec.submission import writer_of_reply

NEWEST_SHOWN = 100
UNSETTLED_SECONDS = 24 * 3600  # after an alias has moved, a reply may be either model's
_KINDS: dict[FeedbackKind, ColumnElement[bool]] = {
    "comments": field_of(FeedbackRow.texts, "comment").as_string() != "",
    "up": FeedbackRow.thumbs_up.is_(True),
    "down": FeedbackRow.thumbs_up.is_(False),
}


class FeedbackBook:
    def __init__(
        self,
        db: Database,
        fleet: Fleet,
        pseudonyms: Pseudonyms,
        options: ArenaOptions,
        canaries: Canaries,
    ) -> None:
        self._db = db
        self._fleet = fleet
        self._pseudonyms = pseudonyms
        self._canaries = canaries
        self._allowance = Allowance(options.votes_per_minute, "pieces of feedback")

    async def add(self, name: str, request: FeedbackRequest, caller: Caller) -> Feedback:
        """`name` is an id or an alias. A person's last thumb on a reply is the one that counts.

        A blend's reply counts for the blend, and for the member that wrote it.
        """
        self._fleet.require_allowed(name, caller)
        voter = await self._pseudonyms.of(caller, request.user_id)
        self._allowance.spend(voter.counted)
        id, subject = self._fleet.names.follow(name, caller), request.reply_id or request.reply
        texts = request.model_dump(include={"comment", "reply", "reply_id"})
        texts |= request.model_dump(include={"edited_reply", "replaced_by"}, exclude_none=True)
        thumb = partial(
            FeedbackRow,
            voter=voter.person,
            created=time.time(),
            thumbs_up=request.thumbs_up,
            subject=subject_of(subject),
        )

        def store(session: Session) -> tuple[Feedback, bool]:
            alias = session.get(AliasRow, name) if id != name else None
            writer = _writer(session, id, alias, request.reply_id)
            if writer in (find(session, id).members or ()):
                _keep(session, thumb(submission_id=id, texts=texts | {"submission_id": writer}))
            row = thumb(submission_id=writer, texts=texts)
            is_new = all(each.thumbs_up != row.thumbs_up for each in _standing(session, row))
            return _describe(_keep(session, row)), is_new

        stored, is_new = await self._db.write(store)
        if id != name and is_new:
            self._canaries.record_thumb(name, stored.submission_id, voter.counted, stored.thumbs_up)
        return stored

    async def summary(
        self,
        name: str,
        caller: Caller,
        *,
        only: FeedbackKind | None = None,
        skip: int = 0,
        limit: int = NEWEST_SHOWN,
    ) -> FeedbackSummary:
        """Anyone may see the counts. The comments are for its owner and the admins."""
        self._fleet.require_allowed(name, caller)
        id = self._fleet.names.follow(name, caller)
        wanted = [FeedbackRow.submission_id == id, *([_KINDS[only]] if only else [])]

        def read(session: Session) -> FeedbackSummary:
            owner, counts = find(session, id).owner, thumbs(session, id)
            may_read = caller.is_admin or (caller.user, caller.role) == (owner, "developer")
            query = select(FeedbackRow).where(*wanted)
            query = query.order_by(FeedbackRow.number.desc()).offset(skip).limit(limit)
            return FeedbackSummary(
                submission_id=id,
                thumbs_up=counts.get((id, True), 0),
                thumbs_down=counts.get((id, False), 0),
                feedback=tuple(map(_describe, session.scalars(query))) if may_read else (),
                total=session.scalar(select(func.count()).where(*wanted)) or 0,
            )

        return await self._db.read(read)


def subject_of(reply: str) -> str:
    """Of a reply's id or its text."""
    return hashlib.sha256(ascii(reply).encode()).hexdigest()[:32]


def about_replies(session: Session, ids: Sequence[str]) -> list[Feedback]:
    """Oldest first, without the copies that count for a blend."""
    query = select(FeedbackRow).where(FeedbackRow.subject.in_(map(subject_of, ids)))
    rows = session.scalars(query.order_by(FeedbackRow.number))
    return [_describe(row) for row in rows if "submission_id" not in row.texts]


def thumbs(session: Session, id: str | None = None) -> dict[tuple[str, bool], int]:
    """Counts, by submission and whether the thumb is up."""
    keys = (FeedbackRow.submission_id, FeedbackRow.thumbs_up)
    query = select(*keys, func.count()).where(FeedbackRow.stands).group_by(*keys)
    rows = session.execute(query if id is None else query.where(FeedbackRow.submission_id == id))
    return {(submission, up): count for submission, up, count in rows}


def _standing(session: Session, row: FeedbackRow) -> Sequence[FeedbackRow]:
    """Its voter's earlier thumb on that reply, if they gave one."""
    same = select(FeedbackRow).filter_by(
        submission_id=row.submission_id, voter=row.voter, subject=row.subject, stands=True
    )
    return session.scalars(same).all()


def _keep(session: Session, row: FeedbackRow) -> FeedbackRow:
    """It replaces the earlier thumb. The same again changes nothing."""
    earlier = _standing(session, row)
    if [(each.thumbs_up, each.texts) for each in earlier] == [(row.thumbs_up, row.texts)]:
        return earlier[0]
    session.add(row)
    session.flush()  # first, so that it does not take the number of a row that goes
    for each in earlier:
        each.stands = False
        if not any(map(each.texts.get, ("comment", "edited_reply", "replaced_by"))):
            session.delete(each)
    return row


def _writer(session: Session, id: str, alias: AliasRow | None, reply_id: str | None) -> str:
    """The submission that wrote the reply. `id` is the one that the request's path leads to now."""
    if reply_id is None:
        if alias and (alias.canary or time.time() < (alias.moved or 0) + UNSETTLED_SECONDS):
            raise ConflictError(
                f"The alias {alias.name} has a canary, or has moved within the last day, so "
                "either of two models may have written the reply. Send its `id` as `reply_id`.",
                param="reply_id",
            )
        return id
    if (writer := writer_of_reply(reply_id)) is None:
        raise RouteNotFoundError("No reply has that `id`. Send it as it came.", param="reply_id")
    models = [find(session, each) for each in (_ever_led_to(session, alias) if alias else [id])]
    if not any(writer in (each.id, *(each.members or ())) for each in models):
        name = alias.name if alias else id
        raise ConflictError(f"That reply is by {writer}, and not by {name}.", param="reply_id")
    return find(session, writer).id


def _ever_led_to(session: Session, alias: AliasRow) -> set[str]:
    changes = session.scalars(select(AliasChangeRow.change).filter_by(alias=alias.name))
    return {alias.submission_id, *(alias.earlier or ()), *(each.submission_id for each in changes)}


def _describe(row: FeedbackRow) -> Feedback:
    fields = {"thumbs_up": row.thumbs_up, "timestamp": row.created, "counted": row.stands}
    return Feedback.model_validate({"submission_id": row.submission_id} | row.texts | fields)
