"""Keeps turns until they expire, and finds them. No reply waits for any of it."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import Select, delete, func, select
from sqlalchemy.orm import Session

from paddock.arena.feedback import about_replies
from paddock.character.messages import conversation_of
from paddock.db.database import Database
from paddock.db.identity import user_hash
from paddock.db.tables import SubmissionRow, TurnRow
from paddock.errors import InvalidRequestError, RouteNotFoundError
from paddock.http.routing import RequestState
from paddock.protocols.openai.chat_request import ChatRequest
from paddock.spec.base import describe_problems
from paddock.spec.character import Conversation
from paddock.spec.keys import Caller
from paddock.spec.submission import writer_of_reply
from paddock.spec.turns import StoredTurn, TurnPage
from paddock.telemetry import get_logger
from paddock.work.write_behind import WriteBehind

DEFAULT_DAYS = 30  # for a turn that its request asked to store
MAX_TURN_BYTES = 1 << 20
MAX_BYTES_A_USER = 1 << 30  # without --store-turns; past this, the oldest go early
MAX_WAITING_BYTES = 64 << 20  # while the database does not answer
PAGE_SIZE = 50

log = get_logger(__name__)


class TurnQuery(BaseModel):
    user: str | None = Field(default=None, max_length=4096, description="A request's `user`")
    model: str | None = Field(default=None, pattern=r"^[a-z0-9_-]{0,64}$", description="An id")
    since: datetime | None = Field(default=None, description="In UTC, unless it has an offset")
    until: datetime | None = Field(default=None, description="The first moment that is left out")
    before: int | None = Field(default=None, ge=0, lt=2**63)

    @classmethod
    def parse(cls, fields: Mapping[str, str]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidRequestError(describe_problems(error.errors())[0]) from None


class _Waiting(NamedTuple):
    """A row's columns."""

    reply_id: str
    submission_id: str
    owner: str
    user_hash: str
    created: float
    expires: float
    turn: str


class TurnBook:
    def __init__(self, db: Database, days: float | None) -> None:
        self.unwritten = WriteBehind(db, self._write)  # each counts as its bytes
        self.keeps_all = days is not None
        self._db = db
        self._seconds = (days or DEFAULT_DAYS) * 86_400

    def record(self, route: str, status: int, state: RequestState) -> None:
        """Once the response has gone. Nothing that goes wrong here may reach its connection."""
        try:
            self._record(state)
        except Exception as error:  # its text could quote the conversation
            log.error("a turn was not stored", cause=type(error).__name__)

    def _record(self, state: RequestState) -> None:
        heard, caller, began = state.transcript, state.caller, time.time() - state.seconds
        if not (heard and state.reply_id and state.model and (heard.store or self.keeps_all)):
            return
        if (answer := heard.answer(state.model)) is None:
            return
        user = None if heard.user in (None, "") else str(heard.user)
        text = StoredTurn(
            **dict(answer),
            reply_id=state.reply_id,
            created=datetime.fromtimestamp(began, UTC),
            expires=datetime.fromtimestamp(expires := began + self._seconds, UTC),
            kind=heard.kind,
            request=heard.request.model_dump(mode="json", by_alias=True, exclude_unset=True),
            seed=heard.seed,
            alias=state.alias,
            key_id=caller.key_id,
            key_user=caller.user,
            user=user,
            metadata=heard.metadata,
        ).model_dump_json()
        if (nbytes := len(text.encode())) > MAX_TURN_BYTES:
            log.warning("a turn was not stored", cause=f"it is over {MAX_TURN_BYTES:,} bytes")
        elif self.unwritten.total + nbytes > MAX_WAITING_BYTES:
            log.warning("a turn was not stored", cause="too many wait for the database")
        else:
            whose = caller.user, user_hash(user or caller.user)
            self.unwritten.add(
                _Waiting(state.reply_id, state.model, *whose, began, expires, text), nbytes
            )

    async def get(self, reply_id: str, caller: Caller) -> StoredTurn:
        is_well_formed = writer_of_reply(reply_id) is not None
        query = _visible_to(caller).filter_by(reply_id=reply_id if is_well_formed else "")
        if turns := (await self._page(query)).turns:
            return turns[0]
        raise RouteNotFoundError(
            "No stored turn of your models has that id. One is stored only under --store-turns, "
            "or if its request sets `store`, and then until it expires."
        )

    async def page(self, asked: TurnQuery, caller: Caller) -> TurnPage:
        query = _visible_to(caller)
        if asked.user:
            query = query.filter_by(user_hash=user_hash(asked.user))
        if asked.model:
            query = query.filter_by(submission_id=asked.model)
        if asked.since:
            query = query.where(TurnRow.created >= _timestamp(asked.since))
        if asked.until:
            query = query.where(TurnRow.created < _timestamp(asked.until))
        if asked.before is not None:
            query = query.where(TurnRow.number < asked.before)
        return await self._page(query)

    async def withdraw(self, reply_id: str) -> None:
        """Its request no longer asks for it to be stored, though the operator still may."""
        if not self.keeps_all:
            await self.unwritten.flush()
            await self._db.write(lambda s: s.execute(delete(TurnRow).filter_by(reply_id=reply_id)))

    async def _page(self, query: Select[TurnRow]) -> TurnPage:
        def read(session: Session) -> TurnPage:
            rows = session.scalars(query.order_by(TurnRow.number.desc()).limit(PAGE_SIZE)).all()
            last = rows[-1].number if len(rows) == PAGE_SIZE else None
            return TurnPage(turns=_describe(session, rows), next=last)

        await self.unwritten.flush()
        return await self._db.read(read)

    def _write(self, session: Session, waiting: Counter[_Waiting]) -> None:
        session.add_all(TurnRow(**each._asdict(), nbytes=size) for each, size in waiting.items())
        for owner in () if self.keeps_all else {each.owner for each in waiting}:
            held = func.sum(TurnRow.nbytes).over(order_by=TurnRow.number.desc()).label("held")
            own = select(TurnRow.number, held).filter_by(owner=owner).subquery()
            excess = select(own.c.number).where(own.c.held > MAX_BYTES_A_USER)
            session.execute(delete(TurnRow).where(TurnRow.number.in_(excess)))


def _visible_to(caller: Caller) -> Select[TurnRow]:
    """An admin sees them all, and a developer those that their own submissions answered."""
    caller.require("developer", "read stored turns")
    query = select(TurnRow).where(TurnRow.expires > time.time())
    own = select(SubmissionRow.id).filter_by(owner=caller.user)
    return query if caller.is_admin else query.where(TurnRow.submission_id.in_(own))


def _describe(session: Session, rows: Sequence[TurnRow]) -> tuple[StoredTurn, ...]:
    feedback = defaultdict(list)
    for each in about_replies(session, [row.reply_id for row in rows]):
        feedback[each.reply_id].append(each)
    return tuple(
        turn.model_copy(
            update={"conversation": _conversation(turn), "feedback": tuple(feedback[turn.reply_id])}
        )
        for turn in (StoredTurn.model_validate_json(row.turn) for row in rows)
    )


def _conversation(turn: StoredTurn) -> Conversation | None:
    if turn.kind == "character":
        return Conversation.model_validate(turn.request)
    if turn.kind == "chat":
        body = ChatRequest.model_validate(turn.request)
        if not (body.tools or body.functions or body.continue_final_message):
            with suppress(InvalidRequestError):  # its history has tool calls
                return conversation_of([each.to_message() for each in body.messages])
    return None


def _timestamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
