"""Chooses who plays whom."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray

from paddock.arena.ratings import ELO_PER_LOG_ODDS, MEAN_RATING, deviation
from paddock.arena.votes import Floats, Integers
from paddock.spec.arena import Rating

UNIFORM_SHARE = 0.4
# An unbeaten model's interval stays wide for ever. The cap stops it from taking every battle.
_MAX_DEVIATION_AT_ONE_BATTLE = 500.0  # Elo; it falls with the root of the number of battles


@dataclass(frozen=True)
class Field:
    """The models that can play now."""

    models: Sequence[str]
    ratings: Floats
    deviations: Floats

    @classmethod
    def of(cls, models: Sequence[str], ratings: Mapping[str, Rating]) -> Self:
        """A model with no rating is taken to be as good as the rest, and wholly uncertain."""
        known = [ratings[model].rating for model in models if model in ratings]
        means = np.full(len(models), np.mean(known) if known else MEAN_RATING)
        deviations = np.full(len(models), _MAX_DEVIATION_AT_ONE_BATTLE)
        for index, model in enumerate(models):
            if rating := ratings.get(model):
                cap = _MAX_DEVIATION_AT_ONE_BATTLE / rating.num_battles**0.5
                means[index], deviations[index] = rating.rating, min(deviation(rating), cap)
        return cls(models, means, deviations)


@dataclass(frozen=True)
class Pairs:
    subject: Integers  # indices into the field
    opponent: Integers
    # The opponent was drawn uniformly, so the battle counts in the subject's retirement test.
    uniform: NDArray[np.bool_]


def draw_pairs(
    field: Field, rng: np.random.Generator, count: int = 1, subject_index: int | None = None
) -> Pairs:
    """The least certain models are the likeliest subjects, which puts newcomers first."""
    size = len(field.models)
    variance = (field.deviations / ELO_PER_LOG_ODDS) ** 2
    subject = rng.choice(size, count, p=variance / variance.sum())
    if subject_index is not None:
        subject[:] = subject_index
    uniform = rng.random(count) < UNIFORM_SHARE
    opponent = (subject + rng.integers(1, size, count)) % size
    for index in np.unique(subject[~uniform]):
        chosen = (subject == index) & ~uniform
        chance = scipy.special.expit((field.ratings[index] - field.ratings) / ELO_PER_LOG_ODDS)
        # What one vote is expected to tell about the gap between the two, in nats.
        gain = np.log1p(chance * (1 - chance) * (variance[index] + variance))
        gain[index] = 0
        opponent[chosen] = rng.choice(size, chosen.sum(), p=gain / gain.sum())
    return Pairs(subject, opponent, uniform)
