"""The votes in memory, so that a refit reads only the new ones from the database."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.arena.ratings import MAX_MODELS
from paddock.arena.votes import LEFT_SCORE, Votes
from paddock.db.arena import VoteRow
from paddock.spec.arena import Source

CHUNK = 5000  # rows; other threads run between chunks
_COLUMNS = np.dtype(
    [
        *((name, np.int64) for name in ("number", "left", "right", "tested")),
        *((name, np.float64) for name in ("score", "length_gap")),
    ]
)


class Tally(NamedTuple):
    battles: int = 0
    # Against uniformly drawn opponents:
    wins: int = 0
    ties: int = 0
    losses: int = 0


class Ledger:
    """One arena's votes from one source."""

    def __init__(self) -> None:
        self.last_vote = 0
        self._indices: dict[str, int] = {}
        self._chunks: list[np.ndarray] = []

    def extend(self, rows: Sequence[Sequence[Any]]) -> None:
        indices = self._indices
        records = [
            (
                number,
                indices.setdefault(left, len(indices)),
                indices.setdefault(right, len(indices)),
                indices.get(tested, -1),
                LEFT_SCORE[winner],
                gap,
            )
            for _, _, number, left, right, tested, winner, gap in rows
        ]
        self._chunks.append(np.array(records, _COLUMNS))
        self.last_vote = records[-1][0]

    def votes(self, max_models: int = MAX_MODELS) -> Votes:
        """Past `max_models`, those that have gone longest without a vote are left out."""
        table, models = self._table(), np.array(list(self._indices))
        left, right = table["left"].copy(), table["right"].copy()
        if len(models) > max_models:
            latest = np.zeros(len(models), np.int64)
            for side in (left, right):
                np.maximum.at(latest, side, table["number"])
            recent = np.argsort(latest, kind="stable")[-max_models:]
            table = table[np.isin(left, recent) & np.isin(right, recent)]
            kept, (left, right) = np.unique([table["left"], table["right"]], return_inverse=True)
            models = models[kept]
        return Votes(
            models.tolist(), left, right, table["score"].copy(), table["length_gap"].copy()
        )

    def tallies(self, since: Mapping[str, int]) -> dict[str, Tally]:
        """For each model in `since`, over the votes after the one of that number."""
        table, size = self._table(), len(self._indices)
        start = np.array([since.get(model, 0) for model in self._indices])
        counts = np.zeros((4, size), np.int64)
        for side, score in ((table["left"], table["score"]), (table["right"], 1 - table["score"])):
            counted = table["number"] > start[side]
            tested = counted & (table["tested"] == side)
            kinds = (counted, *(tested & (score == each) for each in (1, 0.5, 0)))
            counts += [np.bincount(side[kind], minlength=size) for kind in kinds]
        return {
            model: Tally(*counts[:, self._indices[model]].tolist())
            for model in since
            if model in self._indices
        }

    def _table(self) -> np.ndarray:
        if len(self._chunks) > 1:
            self._chunks = [np.concatenate(self._chunks)]
        return self._chunks[0]


class Ledgers:
    """Writers take turns, so votes commit in the order of their numbers and none is missed."""

    def __init__(self) -> None:
        self.boards: defaultdict[tuple[str, Source], Ledger] = defaultdict(Ledger)
        self._last_vote = 0

    def read_more(self, session: Session) -> bool:
        """Reads one chunk, and says whether there may be another."""
        vote = VoteRow
        query = select(
            *(vote.arena, vote.source, vote.number, vote.left_id, vote.right_id),
            *(vote.tested_id, vote.winner, vote.length_gap),
        )
        query = query.where(vote.number > self._last_vote).order_by(vote.number).limit(CHUNK)
        rows = session.connection().execute(query).all()
        by_board: defaultdict[Any, list[Any]] = defaultdict(list)
        for row in rows:
            by_board[row[:2]].append(row)
        for board, its_rows in by_board.items():
            self.boards[board].extend(its_rows)
        self._last_vote = rows[-1][2] if rows else self._last_vote
        return len(rows) == CHUNK
