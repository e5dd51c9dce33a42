"""Filters and sorts the leaderboard's rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from paddock.spec.arena import LeaderboardRow

# Each column's field, and whether its best values are the high ones.
_COLUMNS = {
    "rank": ("rank", False),
    "name": ("display_name", False),
    "rating": ("celo_rating", True),
    "battles": ("num_battles", True),
    "wins": ("win_ratio", True),
    "safety": ("family_friendly_score", True),
    "latency": ("latency_p50", False),
}


@dataclass(frozen=True)
class Order:
    """In a query it is a column's name for the best first, or `-name` for the reverse."""

    column: str = "rank"
    is_reversed: bool = False

    @classmethod
    def asked(cls, query: Mapping[str, str]) -> Self:
        given = query.get("sort", "")
        column = given.removeprefix("-")
        return cls(column, column != given) if column in _COLUMNS else cls()

    @property
    def descending(self) -> bool:
        return _COLUMNS[self.column][1] != self.is_reversed

    def after_choosing(self, column: str) -> str:
        return f"-{column}" if column == self.column and not self.is_reversed else column

    def apply(self, rows: list[LeaderboardRow]) -> list[LeaderboardRow]:
        """What has not been measured goes last, either way."""

        def value(row: LeaderboardRow) -> Any:
            found = getattr(row, _COLUMNS[self.column][0])
            return found.casefold() if isinstance(found, str) else found

        known = [row for row in rows if value(row) is not None]
        known.sort(key=value, reverse=self.descending)
        return known + [row for row in rows if value(row) is None]


def select(
    rows: Iterable[LeaderboardRow], query: Mapping[str, str], user: str
) -> list[LeaderboardRow]:
    def is_shown(row: LeaderboardRow) -> bool:
        return {
            "ranked": row.rank is not None,
            "deployed": row.status == "deployed",
            "mine": row.developer_uid == user,
        }.get(query.get("show", ""), True)

    return [
        row
        for row in filter(is_shown, rows)
        if is_found(query, row.display_name, row.submission_id, row.developer_uid)
    ]


def is_found(query: Mapping[str, str], *names: str | None) -> bool:
    """Whether the search box's text is in any of the names."""
    sought = query.get("q", "").strip().casefold()
    return any(sought in name.casefold() for name in names if name)
