"""Every table. Times are seconds since the epoch.

Users' and models' text is kept as JSON, which can hold any character. A query reads inside
such a column through `json_columns.field_of`.
"""

from datetime import date
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    Double,
    ForeignKey,
    Index,
    Integer,
    Text,
    UniqueConstraint,
    text,
)
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from paddock.db.json_columns import Typed
from paddock.quantize.orders import PreparedModel
from paddock.spec.aliases import AliasChange
from paddock.spec.arena import Retirement
from paddock.spec.base import Record
from paddock.spec.deployment import BackendStatus, ModelKind
from paddock.spec.judging import JudgeCheck, JudgeReport
from paddock.spec.keys import KeyGrant
from paddock.spec.progress import Progress
from paddock.spec.records import Measurements, StageStatus, Status, StatusChange
from paddock.spec.submission import Submission

Json = dict[str, Any]
# SQLite numbers rows by itself only in a column declared as INTEGER, which has 64 bits there.
Serial = BigInteger().with_variant(Integer, "sqlite")


class Results(Measurements):
    """What has been found out about a submission."""

    retired_at_vote: int = 0  # its counts begin after that, or a redeploy would not last
    judge_checks: dict[str, JudgeCheck] = {}  # of it as a judge, by duty and version
    request_mark: str | None = None  # a hash of the idempotency key that it came with

    def updated(self, news: "Results") -> "Results":
        return self.model_copy(update={name: getattr(news, name) for name in news.model_fields_set})


class Canary(Record):
    candidate: str
    share: float  # percent
    started: float
    salt: str  # it decides the users' sides
    slow_seconds: float | None = None
    counts: tuple[dict[str, int], dict[str, int]] = ({}, {})  # the baseline's and the candidate's


_TYPED: tuple[Any, ...] = (
    *(list[StatusChange], PreparedModel, BackendStatus, Results, Progress),
    *(KeyGrant, JudgeCheck, JudgeReport, list[Retirement], Canary, AliasChange),
)


class Base(DeclarativeBase):
    """A change inside a JSON value is not saved: assign a new one."""

    type_annotation_map = {
        str: Text,
        float: Double,
        Json: JSON(none_as_null=True),
        list[str]: JSON(none_as_null=True),
        list[Json]: JSON(none_as_null=True),
        Status: Text,
        StageStatus: Text,
        **{kind: Typed(kind) for kind in _TYPED},
    }


_SUBMISSION = "submissions.id"
_NEXT_CHANGE = text("(SELECT coalesce(max(last_change), 0) + 1 FROM submissions)")


class SubmissionRow(Base):
    __tablename__ = "submissions"
    __table_args__ = (
        Index("ix_submissions_status_purpose", "status", "purpose"),
        Index("ix_submissions_arena_status", "arena", "status"),
        Index("ix_submissions_owner_status", "owner", "status"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(unique=True)  # in order of arrival
    # Writers take turns, so it rises in order of commit, and a reader can ask for just the news.
    last_change: Mapped[int] = mapped_column(
        BigInteger, index=True, insert_default=_NEXT_CHANGE, onupdate=_NEXT_CHANGE
    )
    slug: Mapped[str] = mapped_column(index=True)
    created: Mapped[float]
    owner: Mapped[str]
    search_text: Mapped[str] = mapped_column(default="")  # its names and its owner's
    internal: Mapped[bool]  # an admin submitted it
    purpose: Mapped[str | None]  # such as "reward": the platform runs it for its own use
    spec: Mapped[Json]  # the Submission or the Blend, without secrets
    members: Mapped[list[str] | None]  # a blend's
    arena: Mapped[str | None]
    folder: Mapped[str | None]  # the full path, where `model_repo` names one on the server
    fingerprint: Mapped[str | None] = mapped_column(index=True)  # equal where the same was asked
    reward_id: Mapped[str | None] = mapped_column(ForeignKey(_SUBMISSION), index=True)

    made_from: Mapped[str | None]  # the submission that was resubmitted
    status: Mapped[Status]
    history: Mapped[list[StatusChange]]
    proven: Mapped[bool] = mapped_column(default=False)  # it has been through every stage
    pinned_by: Mapped[str | None]  # "user", or "run" until the next `paddock run`
    # These two keep their objects in the store.
    upload_key: Mapped[str | None] = mapped_column(index=True)
    artifact_key: Mapped[str | None] = mapped_column(index=True)
    prepared: Mapped[PreparedModel | None]  # once its artifact is stored
    replica_status: Mapped[BackendStatus | None]  # of its first replica
    results: Mapped[Results] = mapped_column(default=Results())

    @property
    def submission(self) -> Submission:
        """Not for a blend."""
        return Submission.model_validate(self.spec)

    @property
    def status_reason(self) -> str:
        return self.history[-1].reason

    @property
    def kind(self) -> ModelKind:
        """It is taken for a chat model until its files have been read."""
        return self.prepared.kind if self.prepared and self.listed else "chat"

    @hybrid_property
    def listed(self) -> bool:
        return self.purpose is None

    @listed.inplace.expression
    @classmethod
    def _listed(cls) -> ColumnElement[bool]:
        return cls.purpose.is_(None)


class SecretRow(Base):
    """Apart from the submission, so that no reading of that can show one."""

    __tablename__ = "secrets"

    submission_id: Mapped[str] = mapped_column(ForeignKey(_SUBMISSION), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class StageRow(Base):
    """A stage of a submission's pipeline, or its background work of one kind."""

    __tablename__ = "stages"

    submission_id: Mapped[str] = mapped_column(ForeignKey(_SUBMISSION), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    position: Mapped[int] = mapped_column(index=True)
    background: Mapped[bool] = mapped_column(default=False)
    status: Mapped[StageStatus] = mapped_column(default="waiting", index=True)
    attempts: Mapped[int] = mapped_column(default=0)
    strikes: Mapped[int] = mapped_column(default=0)  # attempts in a row that got nowhere
    not_before: Mapped[float] = mapped_column(default=0.0)
    started: Mapped[float | None]
    ended: Mapped[float | None]
    progress: Mapped[Progress | None]
    error: Mapped[str | None]
    order: Mapped[Json | None] = mapped_column("task_order")
    cursor: Mapped[Json | None] = mapped_column("task_cursor")

    @property
    def is_open(self) -> bool:
        return self.status in ("waiting", "running")


class LogRow(Base):
    __tablename__ = "logs"

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    submission_id: Mapped[str] = mapped_column(ForeignKey(_SUBMISSION), index=True)
    timestamp: Mapped[float]
    level: Mapped[str]
    stage: Mapped[str | None]
    entry: Mapped[str]


class AliasRow(Base):
    __tablename__ = "aliases"

    name: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]
    internal: Mapped[bool] = mapped_column(default=False)  # an admin made it
    submission_id: Mapped[str] = mapped_column(ForeignKey(_SUBMISSION))
    moved: Mapped[float | None]  # when it last left another submission
    co_owners: Mapped[list[str] | None]
    earlier: Mapped[list[str] | None]  # where rollbacks lead, the next one last
    canary: Mapped[Canary | None]

    @property
    def owners(self) -> tuple[str, ...]:
        return (self.owner, *(self.co_owners or ()))


class AliasChangeRow(Base):
    """It outlasts its alias."""

    __tablename__ = "alias_changes"

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    alias: Mapped[str] = mapped_column(index=True)
    change: Mapped[AliasChange]


class TroubledUserRow(Base):
    """A user whom a running canary has counted, and must not count again."""

    __tablename__ = "troubled_users"

    salt: Mapped[str] = mapped_column(primary_key=True)
    trouble: Mapped[str] = mapped_column(primary_key=True)
    user_hash: Mapped[str] = mapped_column(primary_key=True)


class UsageRow(Base):
    __tablename__ = "usage"

    day: Mapped[date] = mapped_column(primary_key=True)
    user: Mapped[str] = mapped_column("user_name", primary_key=True)
    key_id: Mapped[str] = mapped_column(primary_key=True)  # empty for the operator's
    model: Mapped[str] = mapped_column(primary_key=True)
    counts: Mapped[Json]  # by the names that `KeyUsage` has


class StoredRow(Base):
    """What this platform has put, or is putting, in the store. Nothing else there is deleted."""

    __tablename__ = "stored"

    key: Mapped[str] = mapped_column(primary_key=True)
    uploader: Mapped[str | None]  # None for an artifact
    nbytes: Mapped[int] = mapped_column(BigInteger, default=0)
    keep_until: Mapped[float] = mapped_column(default=0.0)  # though no submission refers to it


class KeyRow(Base):
    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    allows: Mapped[KeyGrant]
    created: Mapped[float]
    revoked: Mapped[float | None]


class SessionRow(Base):
    """A signed-in browser."""

    __tablename__ = "sessions"

    digest: Mapped[str] = mapped_column(primary_key=True)
    key_id: Mapped[str | None] = mapped_column(index=True)  # None: the operator's key
    expires: Mapped[float] = mapped_column(index=True)


class IdentityRow(Base):
    """A value that belongs to the database as a whole."""

    __tablename__ = "identity"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class LeaseRow(Base):
    __tablename__ = "leases"

    name: Mapped[str] = mapped_column(primary_key=True)
    holder: Mapped[str]
    expires: Mapped[float]  # by the database's clock


class BattleRow(Base):
    __tablename__ = "battles"

    id: Mapped[str] = mapped_column(primary_key=True)
    arena: Mapped[str]
    owner: Mapped[str | None]  # whose key asked for it; None for one that only the judge sees
    voter: Mapped[str | None]
    left_id: Mapped[str] = mapped_column(ForeignKey(_SUBMISSION))
    right_id: Mapped[str] = mapped_column(ForeignKey(_SUBMISSION))
    tested_id: Mapped[str | None]  # the one whose opponent was drawn uniformly
    conversation: Mapped[Json]
    replies: Mapped[list[str]]  # the left and the right
    expires: Mapped[float | None] = mapped_column(index=True)  # None once it has a vote


class VoteRow(Base):
    """Never changed or deleted. It repeats what a fit needs of its battle, whose row is large."""

    __tablename__ = "votes"
    __table_args__ = (
        UniqueConstraint("battle_id", "source"),
        Index("ix_votes_source", "source", "number"),
        Index("ix_votes_arena", "arena", "source", "number"),
        Index("ix_votes_left", "left_id", "source", "number"),
        Index("ix_votes_right", "right_id", "source", "number"),
    )

    number: Mapped[int] = mapped_column(Serial, primary_key=True)  # in order of commit
    battle_id: Mapped[str] = mapped_column(ForeignKey("battles.id"))
    source: Mapped[str]  # "people", or "judge:" and a panel's id
    voter: Mapped[str]
    created: Mapped[float]
    arena: Mapped[str]
    left_id: Mapped[str]
    right_id: Mapped[str]
    tested_id: Mapped[str | None]
    winner: Mapped[str]
    length_gap: Mapped[float]
    consistent: Mapped[bool | None]  # a judge chose the same in both orders


class BoardRow(Base):
    """The latest fit of one arena's votes from one source."""

    __tablename__ = "boards"

    arena: Mapped[str] = mapped_column(primary_key=True)
    source: Mapped[str] = mapped_column(primary_key=True)
    last_vote: Mapped[int] = mapped_column(BigInteger)
    num_votes: Mapped[int] = mapped_column(BigInteger)
    fitted: Mapped[float]
    ratings: Mapped[Json]  # Ratings, by submission id
    length_effect: Mapped[float | None]
    judge_report: Mapped[JudgeReport | None]
    would_retire: Mapped[list[Retirement]]


class PanelRow(Base):
    """One judge with one rubric."""

    __tablename__ = "panels"

    id: Mapped[str] = mapped_column(primary_key=True)
    judge: Mapped[str]
    rubric: Mapped[str | None] = mapped_column(JSON(none_as_null=True))  # None: not recorded
    standard_at: Mapped[float | None]  # when it last voted as the server's own
    judge_check: Mapped[JudgeCheck | None]


class FeedbackRow(Base):
    __tablename__ = "feedback"

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    submission_id: Mapped[str] = mapped_column(ForeignKey(_SUBMISSION), index=True)
    voter: Mapped[str]
    created: Mapped[float]
    thumbs_up: Mapped[bool]
    texts: Mapped[Json]  # the comment, the reply, its id, and any edit or replacement
    subject: Mapped[str | None] = mapped_column(index=True)  # a hash of the reply's id or text
    stands: Mapped[bool] = mapped_column(default=True)  # its voter has not changed their mind


class ResponseRow(Base):
    """A reply of the Responses API, with its conversation."""

    __tablename__ = "responses"
    __table_args__ = (Index("ix_responses_owner", "owner", "expires", "nbytes"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]
    expires: Mapped[float] = mapped_column(index=True)
    nbytes: Mapped[int] = mapped_column(BigInteger)
    response: Mapped[Json]
    messages: Mapped[list[Json]]
    user_hash: Mapped[str | None] = mapped_column(index=True)  # as in `TurnRow`


class TurnRow(Base):
    """A request and its reply, kept because the operator or the request asked."""

    __tablename__ = "turns"
    __table_args__ = (Index("ix_turns_owner", "owner", "number", "nbytes"),)

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    reply_id: Mapped[str] = mapped_column(unique=True)
    submission_id: Mapped[str] = mapped_column(index=True)
    owner: Mapped[str]  # the key's user
    user_hash: Mapped[str] = mapped_column(index=True)  # of the request's user, or else the owner
    created: Mapped[float] = mapped_column(index=True)
    expires: Mapped[float] = mapped_column(index=True)
    nbytes: Mapped[int] = mapped_column(BigInteger)
    turn: Mapped[str]  # as JSON text, which was written before any transaction began
