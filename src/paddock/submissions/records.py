"""Puts submissions' rows together as their records, and as the list of them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from paddock.db.database import Database
from paddock.db.submissions import find, searchable, stages_of
from paddock.db.tables import AliasRow, LogRow, StageRow, SubmissionRow
from paddock.spec.records import (
    PAGE_SIZE,
    Status,
    SubmissionPage,
    SubmissionRecord,
    SubmissionSummary,
)

MAX_LOG_ENTRIES = 2000  # the newest, in one record
_GROUP_LENGTH = 24
_PACIFIC = "America/Los_Angeles"
_POLL_SECONDS = 0.1
_MOST_QUIET_POLLS = 10  # then it is read anyway, which notices a database that has failed
_FROM_ARTIFACT = ("revision", "base_model", "adapter", "quantization", "backend", "fidelity")


# What a feature above this one adds to a record, given the fields that it has so far.
Section = Callable[[Session, SubmissionRow, Mapping[str, Any]], dict[str, Any]]


class Records:
    def __init__(self, db: Database, sections: Sequence[Section] = ()) -> None:
        self._db = db
        self._sections = sections

    async def get(self, id: str, *, logs_after: int = 0) -> SubmissionRecord:
        return await self._db.read(self._record, id, logs_after)

    async def follow(self, id: str, *, logs_after: int = 0) -> AsyncIterator[SubmissionRecord]:
        """Its record, with the log's new entries, again and again until its pipeline has ended."""
        while True:
            version = await self._db.version()
            yield (record := await self.get(id, logs_after=logs_after))
            if record.status != "pending":
                return
            logs_after = record.logs[-1].number if record.logs else logs_after
            await self._wait_for_a_write(version)

    async def _wait_for_a_write(self, version: object) -> None:
        """Reading a record takes milliseconds from the cores that are quantizing its model."""
        for _ in range(_MOST_QUIET_POLLS):
            await asyncio.sleep(_POLL_SECONDS)
            if await self._db.version() != version:
                return

    async def statuses(self) -> dict[str, Status]:
        """By id, oldest first."""
        query = select(SubmissionRow.id, SubmissionRow.status).where(SubmissionRow.listed)
        query = query.order_by(SubmissionRow.number)
        return await self._db.read(lambda session: dict(session.execute(query).all()))

    async def page(
        self,
        statuses: Collection[Status] = (),
        search: str = "",
        *,
        skip: int = 0,
        limit: int = PAGE_SIZE,
    ) -> SubmissionPage:
        """Newest first. `search` is looked for in the id, name, repo, owner and aliases."""
        table = SubmissionRow
        found = select(table.number).where(table.listed)
        if statuses:
            found = found.where(table.status.in_(statuses))
        if sought := searchable(search.strip()):
            in_alias = AliasRow.name.icontains(sought, autoescape=True)
            has_alias = table.id.in_(select(AliasRow.submission_id).where(in_alias))
            found = found.where(table.search_text.contains(sought, autoescape=True) | has_alias)

        def read(session: Session) -> SubmissionPage:
            newest = table.number.desc()
            numbers = found.order_by(newest).offset(skip).limit(limit)
            query = select(table).where(table.number.in_(numbers)).order_by(newest)
            rows = session.scalars(query).all()
            aliases = _aliases_of(session, [row.id for row in rows])
            return SubmissionPage(
                submissions=tuple(
                    SubmissionSummary(**_summary_of(row, aliases.get(row.id, []))) for row in rows
                ),
                total=session.scalar(select(func.count()).select_from(found.subquery())) or 0,
            )

        return await self._db.read(read)

    def _record(self, session: Session, id: str, logs_after: int) -> SubmissionRecord:
        row = find(session, id)
        newer = select(LogRow).where(LogRow.submission_id == id, LogRow.number > logs_after)
        logs = session.scalars(newer.order_by(LogRow.number.desc()).limit(MAX_LOG_ENTRIES)).all()
        fields = fields_of(row, _aliases_of(session, [id]).get(id, []))
        for section in self._sections:
            fields |= section(session, row, fields)
        fields |= {
            "is_internal_developer": row.internal,
            "us_pacific_date": datetime.fromtimestamp(row.created, ZoneInfo(_PACIFIC)).date(),
            "ranking_group": "blended" if row.members else "single",
            "status_history": row.history,
            "reward_submission_id": row.reward_id,
            "made_from": row.made_from,
            "stages": [_stage(each) for each in stages_of(session, id)],
            "logs": [vars(each) for each in reversed(logs)],
        }
        return SubmissionRecord.model_validate(fields, extra="ignore")


def fields_of(row: SubmissionRow, aliases: list[str]) -> dict[str, Any]:
    """The fields of its record that its own row gives."""
    fields = row.spec | _summary_of(row, aliases) | dict(row.results)
    return fields if row.members else fields | _model_fields(row)


def model_size(parameters: int) -> str:
    """As models are named: 405B, 24B, 1.7B, 360M or 135M."""
    rounded = float(f"{parameters:.{3 if parameters >= 10**11 else 2}g}")
    if 10**8 <= parameters < 10**9:
        rounded = round(parameters / 5e6) * 5e6
    units = ((10**9, "B"), (10**6, "M"), (10**3, "K"))
    scale, unit = next((each for each in units if rounded >= each[0]), (1, ""))
    return f"{rounded / scale:g}{unit}"


def _summary_of(row: SubmissionRow, aliases: list[str]) -> dict[str, Any]:
    return {
        "submission_id": row.id,
        "developer_uid": row.owner,
        "timestamp": row.created,
        "submission_type": "blend" if row.members else "basic",
        "display_name": row.spec["model_name"] or row.id,
        "model_repo": row.spec.get("model_repo"),
        "status": row.status,
        "status_reason": row.status_reason,
        "pinned": row.pinned_by is not None,
        "aliases": aliases,
    }


def _model_fields(row: SubmissionRow) -> dict[str, Any]:
    submission, prepared = row.submission, row.prepared
    params = submission.generation_params
    fields = {name: getattr(prepared, name) for name in _FROM_ARTIFACT if prepared}
    architecture, parameters = prepared and prepared.architecture, prepared and prepared.parameters
    if row.replica_status is not None:
        info = row.replica_status.info
        architecture, parameters = info.architecture, info.parameters
        if row.listed and row.kind == "chat":
            params = submission.fitted_to(info).generation_params
        fields |= {"gpu_counts": info.gpu_counts, "backend": info.backend}
    recipe: dict[str, Any] = {
        "generation_params": params.model_dump() | {"stopping_words": submission.stopping_words},
        **params.model_dump(include={"best_of", "max_input_tokens", "max_output_tokens"}),
    }
    if row.kind != "chat":
        recipe = dict.fromkeys((*recipe, "reward_model", "arena"))
        recipe["max_input_tokens"] = row.replica_status and row.replica_status.info.max_context
    return fields | {
        "model_kind": row.kind,
        "language_model": submission.model_repo,
        "model_group": submission.model_repo[:_GROUP_LENGTH],
        "model_architecture": architecture,
        "model_num_parameters": parameters,
        "model_size": model_size(parameters) if parameters else None,
        **recipe,
    }


def _stage(row: StageRow) -> dict[str, Any]:
    seconds = (row.ended or time.time()) - row.started if row.started else None
    return vars(row) | {"seconds": seconds}


def _aliases_of(session: Session, ids: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    query = select(AliasRow).where(AliasRow.submission_id.in_(ids)).order_by(AliasRow.name)
    for alias in session.scalars(query):
        found.setdefault(alias.submission_id, []).append(alias.name)
    return found
