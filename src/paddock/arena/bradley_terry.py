"""The Bradley-Terry model's most likely coefficients, and their sandwich covariance.

The log-odds that the left model wins is its strength less the right one's, plus a coefficient times
the length gap. The coefficients are the strengths, then the one for length.
"""

import numpy as np
import scipy  # which loads each of its parts on first use

from paddock.arena.votes import Floats, Votes

_TOLERANCE = 1e-7  # log-odds; the step after one this small would be lost in rounding
_MAX_STEPS = 100
_MIN_STEP_SHARE = 1e-6
# A few residuals say little about a variance: three ties would claim that there is none. So each
# model's are pooled with this many battles' worth of the variance that the model itself predicts.
_POOLED_BATTLES = 3


def solve(votes: Votes, precision: Floats) -> Floats:
    """Newton's method, under a zero-mean normal prior with this precision on each coefficient."""
    coefficients = np.zeros(len(votes.models) + 1)
    loss = _loss(votes, coefficients, precision)
    for _ in range(_MAX_STEPS):
        chance = scipy.special.expit(_log_odds(votes, coefficients))
        residual = votes.score - chance
        slope = np.append(votes.by_model(residual, -residual), residual @ votes.length_gap)
        curvature = _gram(votes, chance * (1 - chance), precision)
        factor = scipy.linalg.cho_factor(curvature)
        step = scipy.linalg.cho_solve(factor, slope - precision * coefficients)
        if np.abs(step).max() < _TOLERANCE:
            break
        share = 1.0  # a whole step can overshoot where results are lopsided
        while (lower := _loss(votes, coefficients + share * step, precision)) > loss * (1 + 1e-12):
            share /= 2
            if share < _MIN_STEP_SHARE:
                return coefficients
        coefficients, loss = coefficients + share * step, lower
    return coefficients


def covariance(votes: Votes, coefficients: Floats, precision: Floats) -> Floats:
    """It takes the spread from the residuals, so it holds whatever the share of ties."""
    chance = scipy.special.expit(_log_odds(votes, coefficients))
    predicted = chance * (1 - chance)
    battles = votes.battles()
    fewest = np.minimum(battles[votes.left], battles[votes.right])
    pooled = _POOLED_BATTLES / (_POOLED_BATTLES + fewest)
    observed = (1 - pooled) * (votes.score - chance) ** 2 + pooled * predicted
    bread = np.linalg.inv(_gram(votes, predicted, precision))
    sandwich: Floats = bread @ _gram(votes, observed, precision) @ bread
    return sandwich


def _log_odds(votes: Votes, coefficients: Floats) -> Floats:
    odds: Floats = coefficients[votes.left] - coefficients[votes.right]
    odds += coefficients[-1] * votes.length_gap
    return odds


def _loss(votes: Votes, coefficients: Floats, precision: Floats) -> float:
    odds = _log_odds(votes, coefficients)
    misfit = np.logaddexp(0, odds).sum() - votes.score @ odds
    return float(misfit + precision @ coefficients**2 / 2)


def _gram(votes: Votes, weight: Floats, precision: Floats) -> Floats:
    """X' W X plus the prior, without the votes-by-models matrix X ever being built."""
    size = len(votes.models)
    pairs = np.bincount(votes.left * size + votes.right, weight, size * size).reshape(size, size)
    pairs = pairs + pairs.T
    by_length = weight * votes.length_gap
    gram = np.diag(np.append(pairs.sum(axis=1), by_length @ votes.length_gap) + precision)
    gram[:size, :size] -= pairs
    gram[size, :size] = gram[:size, size] = votes.by_model(by_length, -by_length)
    return gram
