"""Ratings on the Elo scale, with their intervals."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray

from paddock.arena import bradley_terry
from paddock.arena.votes import Floats, Votes
from paddock.errors import InvalidRequestError
from paddock.spec.arena import Provisional, Rating

MEAN_RATING = 1000.0
ELO_PER_LOG_ODDS = 400 / math.log(10)
PRIOR_DEVIATION = 600.0  # Elo
MAX_MODELS = 5_000  # the fit holds a few models-by-models matrices
Z_95 = 1.959964

_PRIOR_PRECISION = (ELO_PER_LOG_ODDS / PRIOR_DEVIATION) ** 2
_ESTABLISHED_BATTLES = 100


@dataclass(frozen=True)
class Fit:
    ratings: Sequence[Rating]  # in the order of the votes' models
    length_effect: float | None  # Elo that a reply gains by being twice as long as the other


def fit(votes: Votes, *, prior: bool = True, control_length: bool = False) -> Fit:
    """The ratings' mean is 1000, with less weight on new models and none on provisional ones."""
    size = len(votes.models)
    if size > MAX_MODELS:
        raise InvalidRequestError(f"The votes name {size:,} models; the limit is {MAX_MODELS:,}.")
    if not control_length:
        votes = dataclasses.replace(votes, length_gap=np.zeros(len(votes)))
    battles, points = votes.battles(), votes.points()
    settled = _largest_comparable_group(votes, battles)
    marks = list(map(_mark, settled, battles, points))

    precision = np.full(size + 1, _PRIOR_PRECISION)
    if not prior:
        _require_settled(votes.models, marks)
        precision[1:size] = 0  # only differences count, so holding one strength at 0 biases none
    coefficients = bradley_terry.solve(votes, precision)
    covariance = bradley_terry.covariance(votes, coefficients, precision)[:size, :size]

    # Intervals are of the distance from this mean, so a barely known model must not shake it.
    weights = np.minimum(battles, _ESTABLISHED_BATTLES) * (settled if settled.any() else 1)
    weights /= weights.sum()
    with_mean = covariance @ weights
    variances = covariance.diagonal() - 2 * with_mean + weights @ with_mean
    elo = MEAN_RATING + ELO_PER_LOG_ODDS * (coefficients[:size] - weights @ coefficients[:size])
    margins = Z_95 * ELO_PER_LOG_ODDS * np.sqrt(variances)
    ratings = [
        Rating(
            model=model,
            rating=elo[index],
            ci_low=elo[index] - margins[index],
            ci_high=elo[index] + margins[index],
            num_battles=int(battles[index]),
            num_wins=points[index],
            provisional=marks[index],
        )
        for index, model in enumerate(votes.models)
    ]
    length_effect = float(coefficients[-1]) * ELO_PER_LOG_ODDS / 3  # twice as long is a gap of 1/3
    return Fit(ratings, length_effect if control_length else None)


def deviation(rating: Rating) -> float:
    return (rating.ci_high - rating.ci_low) / (2 * Z_95)


def anchor(ratings: Sequence[Rating], earlier: Mapping[str, Rating]) -> list[Rating]:
    """Shifts every rating alike, so that the models rated `earlier` keep their mean.

    Ten weak newcomers then arrive below the field, instead of lifting it.
    """
    known = [rating for rating in ratings if rating.model in earlier]
    if not known:
        return list(ratings)
    moves = [earlier[rating.model].rating - rating.rating for rating in known]
    weights = [earlier[rating.model].num_battles for rating in known]
    shift = float(np.average(moves, weights=weights))
    shifted = ("rating", "ci_low", "ci_high")
    return [
        rating.model_copy(update={name: getattr(rating, name) + shift for name in shifted})
        for rating in ratings
    ]


def _largest_comparable_group(votes: Votes, battles: Floats) -> NDArray[np.bool_]:
    """The models that chains of wins or ties link both ways. Votes bound only their differences."""
    size = len(votes.models)
    scored = np.zeros((size, size), dtype=np.int8)
    scored[votes.left[votes.score > 0], votes.right[votes.score > 0]] = 1
    scored[votes.right[votes.score < 1], votes.left[votes.score < 1]] = 1
    graph = scipy.sparse.csr_array(scored)
    _, group = scipy.sparse.csgraph.connected_components(graph, connection="strong")
    members, evidence = np.bincount(group), np.bincount(group, battles)
    # The name breaks ties, so that the order of the votes does not.
    best = max(range(size), key=lambda i: (members[group[i]], evidence[group[i]], votes.models[i]))
    inside: NDArray[np.bool_] = (group == group[best]) & (members[group[best]] > 1)
    return inside


def _mark(settled: bool, battles: float, points: float) -> Provisional | None:
    if settled:
        return None
    if points == battles:
        return "unbeaten"
    return "winless" if points == 0 else "unconnected"


def _require_settled(models: Sequence[str], marks: Sequence[Provisional | None]) -> None:
    for model, mark in sorted(zip(models, marks, strict=True)):
        if mark:
            raise InvalidRequestError(
                f"{model[:100]!r} is {mark}, so without the prior it has no finite rating. "
                "Keep the prior, or add votes."
            )
