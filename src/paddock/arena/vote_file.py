"""Reads votes from a CSV or JSON Lines file."""

import math
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from paddock.arena.votes import Votes, length_gap
from paddock.errors import ConfigurationError
from paddock.serving.rows import (
    Rows,
    column_name,
    json_rows,
    looks_like_json,
    no_header,
    table_rows,
)
from paddock.spec.arena import Winner
from paddock.user_files import read_text

MAX_FILE_BYTES = 1024**3

_SIDES = (("left", "right"), ("model_a", "model_b"))
_COLUMNS = "`left,right,winner` or `model_a,model_b,winner`"
_WINNERS: dict[str, Winner] = {
    **dict.fromkeys(("left", "model_a", "a"), "left"),
    **dict.fromkeys(("right", "model_b", "b"), "right"),
    **dict.fromkeys(("tie", "draw", "tie_bothbad", "both_bad"), "tie"),
}
_key = lru_cache(maxsize=1024)(column_name)


def read_votes(path: Path, *, with_lengths: bool = False) -> Votes:
    """`with_lengths` also needs the columns `left_length` and `right_length`."""
    text = read_text(path, what="vote file", max_bytes=MAX_FILE_BYTES)
    rows: Rows | None
    if looks_like_json(text):
        rows = json_rows(text, path, "vote")
    elif (rows := table_rows(text, path, lambda header: _sides(header) is not None)) is None:
        raise no_header(path, f"the columns {_COLUMNS}")
    votes = Votes.from_rows(_votes(rows, path, with_lengths))
    if not len(votes):
        raise ConfigurationError(f"{path} has no votes between two different models.")
    return votes


def _votes(rows: Rows, path: Path, with_lengths: bool) -> Iterator[tuple[str, str, Winner, float]]:
    for line, row in rows:
        try:
            fields = {_key(key): row[key] for key in row} if isinstance(row, dict) else {}
            if (sides := _sides(fields)) is None:
                raise ValueError(f"A vote needs {_COLUMNS}.")
            left, right = (_model(fields, side) for side in sides)
            winner = _winner(fields["winner"], left, right)
            gap = _gap(fields, sides) if with_lengths else 0.0
        except ValueError as error:
            raise ConfigurationError(f"{path}, line {line}: {error}") from error
        if left != right:  # a model against itself says nothing about any rating
            yield left, right, winner, gap


def _sides(columns: Collection[str]) -> tuple[str, str] | None:
    for left, right in _SIDES:
        if left in columns and right in columns and "winner" in columns:
            return left, right
    return None


def _model(fields: Mapping[str, Any], side: str) -> str:
    value = fields[side]
    if isinstance(value, str | int | float) and (name := _tidy(str(value))):
        return name
    raise ValueError(f"`{side}` should be a model's name.")


@lru_cache(maxsize=16_384)
def _tidy(name: str) -> str:
    """One spelling for names that look the same."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\u200b", "").split())


def _winner(value: Any, left: str, right: str) -> Winner:
    text = _tidy(str(value))
    by_side = _WINNERS.get(_key(text))
    by_name: Winner | None = "left" if text == left else "right" if text == right else None
    # With models called A and B, a winner of "A" means the model, on whichever side it is.
    if winner := by_name if by_name and len(text) == 1 else by_side or by_name:
        return winner
    raise ValueError(
        f"The winner is {text[:64]!r}. Write left, right, tie, model_a, model_b or a model's name."
    )


def _gap(fields: Mapping[str, Any], sides: tuple[str, str]) -> float:
    names = [f"{side}_length" for side in sides]
    try:
        lengths = [float(fields[name]) for name in names]
    except (KeyError, TypeError, ValueError, OverflowError):
        lengths = [math.nan]
    if not all(0 <= length < math.inf for length in lengths):
        raise ValueError(f"To control for length, `{names[0]}` and `{names[1]}` must be counts.")
    return length_gap(*lengths)
