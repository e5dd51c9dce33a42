"""Battles, votes, fitted leaderboards and feedback."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _required(name: str, kind: Any, *constraints: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *constraints, nullable=False, **options)


def upgrade() -> None:
    op.create_table(
        "battles",
        _required("id", sa.Text, primary_key=True),
        _required("arena", sa.Text),
        sa.Column("owner", sa.Text),
        sa.Column("voter", sa.Text),
        _required("left_id", sa.Text, sa.ForeignKey("submissions.id")),
        _required("right_id", sa.Text, sa.ForeignKey("submissions.id")),
        sa.Column("tested_id", sa.Text),
        _required("conversation", sa.JSON),
        _required("replies", sa.JSON),
        sa.Column("expires", sa.Double, index=True),
    )
    op.create_table(
        "votes",
        _required("number", _SERIAL, primary_key=True),
        _required("battle_id", sa.Text, sa.ForeignKey("battles.id")),
        _required("source", sa.Text),
        _required("voter", sa.Text),
        _required("created", sa.Double),
        _required("arena", sa.Text),
        _required("left_id", sa.Text),
        _required("right_id", sa.Text),
        sa.Column("tested_id", sa.Text),
        _required("winner", sa.Text),
        _required("length_gap", sa.Double),
        sa.Column("consistent", sa.Boolean),
        sa.UniqueConstraint("battle_id", "source"),
        sa.Index("ix_votes_source", "source", "number"),
        sa.Index("ix_votes_arena", "arena", "source", "number"),
        sa.Index("ix_votes_left", "left_id", "source", "number"),
        sa.Index("ix_votes_right", "right_id", "source", "number"),
    )
    op.create_table(
        "boards",
        _required("arena", sa.Text, primary_key=True),
        _required("source", sa.Text, primary_key=True),
        _required("last_vote", sa.BigInteger),
        _required("num_votes", sa.BigInteger),
        _required("fitted", sa.Double),
        _required("ratings", sa.JSON),
        sa.Column("length_effect", sa.Double),
        sa.Column("judge_report", sa.JSON),
        _required("would_retire", sa.JSON),
    )
    op.create_table(
        "feedback",
        _required("number", _SERIAL, primary_key=True),
        _required("submission_id", sa.Text, sa.ForeignKey("submissions.id"), index=True),
        _required("voter", sa.Text),
        _required("created", sa.Double),
        _required("thumbs_up", sa.Boolean),
        _required("texts", sa.JSON),
    )
