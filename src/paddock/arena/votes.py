"""Votes as columns of numbers, which is how the statistics take them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from paddock.spec.arena import Winner

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

LEFT_SCORE: dict[Winner, float] = {"left": 1.0, "right": 0.0, "tie": 0.5}


def length_gap(left_length: float, right_length: float) -> float:
    """From -1 to 1, and above 0 when the left reply is longer."""
    return (left_length - right_length) / (left_length + right_length or 1)


@dataclass(frozen=True)
class Votes:
    models: Sequence[str]
    left: Integers  # indices into `models`
    right: Integers
    score: Floats  # the left model's: 1, 0.5 or 0
    length_gap: Floats

    @classmethod
    def from_rows(cls, rows: Iterable[tuple[str, str, Winner, float]]) -> Self:
        """A row is the left model, the right model, the winner and the length gap."""
        indices: dict[str, int] = {}
        numbers = (
            (
                indices.setdefault(left, len(indices)),
                indices.setdefault(right, len(indices)),
                LEFT_SCORE[winner],
                gap,
            )
            for left, right, winner, gap in rows
        )
        left, right, score, gap = np.fromiter(numbers, np.dtype((np.float64, 4))).T.copy()
        return cls(tuple(indices), left.astype(np.int64), right.astype(np.int64), score, gap)

    def __len__(self) -> int:
        return len(self.score)

    def by_model(self, on_left: Floats, on_right: Floats) -> Floats:
        """Each model's sum of a value that every vote has for each of its sides."""
        size = len(self.models)
        sums = np.bincount(self.left, on_left, size) + np.bincount(self.right, on_right, size)
        return sums.astype(np.float64)

    def battles(self) -> Floats:
        ones = np.ones(len(self))
        return self.by_model(ones, ones)

    def points(self) -> Floats:
        """Wins, with a tie as half of one."""
        return self.by_model(self.score, 1 - self.score)
