"""Puts the latest fit beside the submissions' records. Reading it never waits for a refit."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.arena.feedback import thumbs
from paddock.arena.queries import ratings_of
from paddock.arena.standing import standing
from paddock.db.arena import BoardRow
from paddock.db.database import Database
from paddock.db.tables import SubmissionRow
from paddock.errors import RouteNotFoundError
from paddock.jobs.records import fields_of
from paddock.spec.arena import Leaderboard, Source
from paddock.spec.submission import DEFAULT_ARENA

_UNMEASURED = dict.fromkeys(
    (
        *("family_friendly_score", "family_friendly_standard_error", "model_size"),
        *("best_of", "max_input_tokens", "max_output_tokens"),
    )
)


class Leaderboards:
    def __init__(self, db: Database, rules: Sequence[str]) -> None:
        self._db = db
        self._rules = rules

    async def show(self, arena: str | None = None, source: Source = "people") -> Leaderboard:
        """It has the deployed submissions, and every other that has votes."""
        return await self._db.read(lambda s: self._read(s, arena or DEFAULT_ARENA, source))

    def _read(self, session: Session, arena: str, source: Source) -> Leaderboard:
        named = session.scalars(select(SubmissionRow.arena).distinct())
        arenas = sorted({DEFAULT_ARENA, *filter(None, named)})
        if arena not in arenas:
            raise RouteNotFoundError(
                f"There is no arena {arena[:64]!r}. There are: {', '.join(arenas[:50])}."
            )
        board = session.get(BoardRow, (arena, source))
        ratings, counts = ratings_of(session, arena, source), thumbs(session)
        query = select(SubmissionRow).filter_by(arena=arena).order_by(SubmissionRow.number)
        rows = []
        for row in session.scalars(query):
            if row.status == "deployed" or row.id in ratings:
                fields = _UNMEASURED | fields_of(row, aliases=[])
                fields["thumbs_up"] = counts.get((row.id, True), 0)
                fields["thumbs_down"] = counts.get((row.id, False), 0)
                rows.append(fields | standing(fields, ratings.get(row.id), self._rules))
        rows.sort(key=lambda row: (not _is_ranked(row), -(row["celo_rating"] or -1e9)))
        for rank, fields in enumerate(rows, start=1):
            fields["rank"] = rank if _is_ranked(fields) else None
        whole = {
            "arena": arena,
            "arenas": arenas,
            "source": source,
            "num_votes": board.num_votes if board else 0,
            "fitted_at": board and board.fitted,
            "length_effect": board and board.length_effect,
            "rows": rows,
            "judge": board and board.judge_report,
            "would_retire": board.would_retire if board else (),
        }
        return Leaderboard.model_validate(whole, extra="ignore")


def _is_ranked(fields: dict[str, Any]) -> bool:
    return fields["celo_rating"] is not None and fields["ineligible_reason"] is None
