"""Submissions, their stages and logs, aliases, stored objects, keys and leases."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _submission(**options: Any) -> sa.Column[str]:
    reference = sa.ForeignKey("submissions.id")
    return sa.Column("submission_id", sa.Text, reference, nullable=False, **options)


def upgrade() -> None:
    op.create_table(
        "submissions",
        _required("id", sa.Text, primary_key=True),
        _required("number", sa.Integer, unique=True),
        _required("last_change", sa.BigInteger, index=True),
        _required("slug", sa.Text, index=True),
        _required("created", sa.Double),
        _required("owner", sa.Text),
        _required("search_text", sa.Text),
        _required("internal", sa.Boolean),
        sa.Column("purpose", sa.Text),
        _required("spec", sa.JSON),
        sa.Column("members", sa.JSON),
        sa.Column("arena", sa.Text),
        sa.Column("folder", sa.Text),
        sa.Column("fingerprint", sa.Text, index=True),
        sa.Column("reward_id", sa.Text, sa.ForeignKey("submissions.id"), index=True),
        _required("status", sa.Text),
        _required("history", sa.JSON),
        _required("proven", sa.Boolean),
        sa.Column("pinned_by", sa.Text),
        sa.Column("upload_key", sa.Text, index=True),
        sa.Column("artifact_key", sa.Text, index=True),
        sa.Column("prepared", sa.JSON),
        sa.Column("replica_status", sa.JSON),
        _required("results", sa.JSON),
        sa.Index("ix_submissions_status_purpose", "status", "purpose"),
        sa.Index("ix_submissions_arena_status", "arena", "status"),
        sa.Index("ix_submissions_owner_status", "owner", "status"),
    )
    op.create_table(
        "secrets",
        _submission(primary_key=True),
        _required("name", sa.Text, primary_key=True),
        _required("value", sa.Text),
    )
    op.create_table(
        "stages",
        _submission(primary_key=True),
        _required("name", sa.Text, primary_key=True),
        _required("position", sa.Integer, index=True),
        _required("background", sa.Boolean),
        _required("status", sa.Text, index=True),
        _required("attempts", sa.Integer),
        _required("strikes", sa.Integer),
        _required("not_before", sa.Double),
        sa.Column("started", sa.Double),
        sa.Column("ended", sa.Double),
        sa.Column("progress", sa.JSON),
        sa.Column("error", sa.Text),
        sa.Column("task_order", sa.JSON),
        sa.Column("task_cursor", sa.JSON),
    )
    op.create_table(
        "logs",
        _required("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        _submission(index=True),
        _required("timestamp", sa.Double),
        _required("level", sa.Text),
        sa.Column("stage", sa.Text),
        _required("entry", sa.Text),
    )
    op.create_table(
        "aliases",
        _required("name", sa.Text, primary_key=True),
        _required("owner", sa.Text),
        _submission(),
    )
    op.create_table(
        "stored",
        _required("key", sa.Text, primary_key=True),
        sa.Column("uploader", sa.Text),
        _required("nbytes", sa.BigInteger),
        _required("keep_until", sa.Double),
    )
    op.create_table(
        "api_keys",
        _required("id", sa.Text, primary_key=True),
        _required("digest", sa.Text, unique=True),
        _required("allows", sa.JSON),
        _required("created", sa.Double),
        sa.Column("revoked", sa.Double),
    )
    op.create_table(
        "sessions",
        _required("digest", sa.Text, primary_key=True),
        sa.Column("key_id", sa.Text, index=True),
        _required("expires", sa.Double, index=True),
    )
    op.create_table(
        "leases",
        _required("name", sa.Text, primary_key=True),
        _required("holder", sa.Text),
        _required("expires", sa.Double),
    )
