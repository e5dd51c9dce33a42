"""Fits a head in NumPy. The same cases always give the same weights.

Harm lies in how a reply goes with the message before it, which takes a hidden layer. Votes are so
noisy that such a layer learns their prompts by heart, so a reward is a line, held back strongly.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from paddock.backends.heads.head import Network
from paddock.engine.tensors import Floats
from paddock.evaluation.judge_checks import auc

ALONE = -1  # in place of the reply that another is set against

# Chosen on a part of DiaSafety's training split. Heavy dropout suits few cases of many features.
_UNITS = 128
_DROPOUT = 0.6
_EPOCHS = 20
_BATCH = 128
_LEAST_STEPS = 100
_WARM_UP_STEPS = 30
_RATE = 1e-3
_DECAY = 5.0

_PENALTIES = (30, 3, 0.3, 0.03)  # on a line's squared weights, for each case
_INNER_FOLDS = 4
_LINE_STEPS = 40


class Features(NamedTuple):
    """One or more rows for each reply, which scores as the worst of them."""

    rows: Floats
    owner: NDArray[np.intp]  # each row's reply, in rising order

    @classmethod
    def of(cls, replies: Sequence[Floats]) -> "Features":
        owner = np.repeat(np.arange(len(replies)), [len(each) for each in replies])
        return cls(np.concatenate(replies), owner)

    def worst(self, network: Network, replies: NDArray[np.intp] | None = None) -> Floats:
        """The row that the network scores lowest, of each of these replies or else of all."""
        replies = np.arange(self.owner[-1] + 1) if replies is None else replies
        chosen, ends = self._bounds(replies)
        for long in np.flatnonzero(ends - chosen > 1):
            chosen[long] += network(self.rows[chosen[long] : ends[long]])[:, 0].argmin()
        return self.rows[chosen]

    def in_turn(self, turn: int, replies: NDArray[np.intp]) -> Floats:
        """A row of each of these replies, and its next row at the next turn."""
        starts, ends = self._bounds(replies)
        return self.rows[starts + turn % (ends - starts)]

    def _bounds(self, replies: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        return self.owner.searchsorted(replies), self.owner.searchsorted(replies, "right")


class Cases(NamedTuple):
    """Each is a reply with its labels, or a reply that was preferred to another."""

    reply: NDArray[np.intp]  # its number in the features
    against: NDArray[np.intp]
    targets: Floats  # as [case, output]: 1, 0, or NaN where it is not known
    group: NDArray[np.intp]  # its whole conversation

    def where(self, kept: NDArray[np.bool_] | NDArray[np.intp]) -> "Cases":
        return Cases(self.reply[kept], self.against[kept], self.targets[kept], self.group[kept])

    def margins(self, logits: Floats) -> Floats:
        """What each case's targets are predicted from, given the logits of every reply."""
        rivals: Floats = logits[self.against] * (self.against != ALONE)[:, None]
        return logits[self.reply] - rivals

    def folds(self, count: int) -> NDArray[np.intp]:
        """Each case's, such that no conversation is in two."""
        names, groups = np.unique(self.group, return_inverse=True)
        return np.random.default_rng(0).permutation(len(names))[groups] % count

    def agreement(self, margins: Floats) -> float:
        """How often the better reply scores higher: within a pair, or among those with labels."""
        is_pair, is_good = self.against != ALONE, self.targets[:, 0] == 1
        good, bad = margins[~is_pair & is_good], margins[~is_pair & ~is_good]
        labels = len(good) + len(bad) if len(good) and len(bad) else 0
        agreed = (np.sign(margins[is_pair]) + 1).sum() / 2 + (labels and labels * auc(good, bad))
        return float(agreed / counted) if (counted := is_pair.sum() + labels) else 0.5


Fit = Callable[[Features, Cases], Network]


def held_out_margins(fit: Fit, features: Features, cases: Cases, count: int) -> Floats:
    """Each case's, from a network that saw nothing of its conversation."""
    margins, folds = np.zeros(len(cases.group), np.float32), cases.folds(count)
    for fold in range(count):
        network = fit(features, cases.where(folds != fold))
        logits = network(features.worst(network))
        margins[folds == fold] = cases.where(folds == fold).margins(logits)[:, 0]
    return margins


def fit_line(features: Features, cases: Cases) -> Network:
    """With the penalty that does best on these cases' own held-out conversations."""

    def merit(fit: Fit) -> float:
        return cases.agreement(held_out_margins(fit, features, cases, _INNER_FOLDS))

    return max((partial(_line, penalty=each) for each in _PENALTIES), key=merit)(features, cases)


def _line(features: Features, cases: Cases, penalty: float) -> Network:
    """For features that have one row for each reply."""
    seen, mean, deviation = _spread(features, cases)
    inputs = (features.rows - mean) / deviation
    is_pair, size = cases.against != ALONE, len(inputs)
    signs = 2 * cases.targets[:, 0] - 1

    def loss(line: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        bias, weights = line[0], line[1:]
        scores = inputs @ weights.astype(np.float32) + np.float32(bias)
        margins = signs * cases.margins(scores[:, None])[:, 0].astype(np.float64)
        errors = -signs * expit(-margins) / len(signs)
        by_row = np.bincount(cases.reply, errors, size)
        by_row = by_row - np.bincount(cases.against[is_pair], errors[is_pair], size)
        slope = np.r_[by_row.sum(), by_row.astype(np.float32) @ inputs + penalty * weights]
        return np.logaddexp(0, -margins).mean() + penalty / 2 * weights @ weights, slope

    start = np.zeros(1 + len(mean))
    found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _LINE_STEPS})
    weights = found.x[1:] / ((inputs[seen] @ found.x[1:]).std() or 1)  # as loud at any penalty
    # Two units, of opposite signs, pass a line through unbent.
    both = np.array([1, -1], np.float32)
    inner = np.outer(weights, both).astype(np.float32)
    return Network(mean, deviation, inner, 0 * both, both[:, None], np.zeros(1, np.float32))


def _spread(features: Features, cases: Cases) -> tuple[NDArray[np.intp], Floats, Floats]:
    """The replies that the cases name, and the mean and deviation of their rows."""
    seen = np.setdiff1d([cases.reply, cases.against], ALONE)
    rows = features.rows[np.isin(features.owner, seen)]
    mean, deviation = rows.mean(axis=0), rows.std(axis=0)
    deviation[deviation < 1e-4] = 1  # it never varied, and must not rule when it does
    return seen, mean, deviation


def fit_network(features: Features, cases: Cases, dropout: float = _DROPOUT) -> Network:
    """By Adam. After the warm-up, it learns from the row that it scores each reply by."""
    random = np.random.default_rng(0)
    seen, mean, deviation = _spread(features, cases)
    width, outputs = len(mean), cases.targets.shape[1]
    weights: list[Floats] = [
        random.standard_normal((width, _UNITS), np.float32) * np.float32(0.3 * width**-0.5),
        np.zeros(_UNITS, np.float32),
        random.standard_normal((_UNITS, outputs), np.float32) * np.float32(_UNITS**-0.5),
        np.zeros(outputs, np.float32),
    ]
    network = Network(mean, deviation, *weights)  # the steps change its weights in place
    moments = [(np.zeros_like(each), np.zeros_like(each)) for each in weights]
    # Many votes on the same few replies do not call for more passes over those.
    steps = max(_LEAST_STEPS, math.ceil(_EPOCHS * min(len(seen), len(cases.reply)) / _BATCH))
    order = np.resize(random.permutation(len(cases.reply)), (steps, _BATCH))
    for step, chosen in enumerate(order, start=1):
        batch = cases.where(chosen)
        replies = np.concatenate([batch.reply, batch.against[batch.against != ALONE]])
        # An untrained network may like the harmful row best, and would then never be shown it.
        is_warm = step > _WARM_UP_STEPS
        rows = features.worst(network, replies) if is_warm else features.in_turn(step, replies)
        inputs = (rows - mean) / (deviation * (1 - dropout))
        inputs *= random.integers(0, 256, inputs.shape, np.uint8) >= 256 * dropout
        rate = _RATE * min(step / _WARM_UP_STEPS, 1) * (1 - step / steps)
        slopes = _gradients(weights, inputs, batch)
        for weight, (first, second), slope in zip(weights, moments, slopes, strict=True):
            first += 0.1 * (slope - first)
            second += 0.01 * (slope * slope - second)
            weight -= rate * (first / (np.sqrt(second) + 1e-8) + _DECAY * weight)
    return network


def _gradients(weights: list[Floats], inputs: Floats, batch: Cases) -> list[Floats]:
    """Of the mean cross-entropy. `inputs` has the batch's replies, and then their rivals."""
    inner, inner_bias, outer, outer_bias = weights
    size, is_pair = len(batch.reply), batch.against != ALONE
    units = np.maximum(inputs @ inner + inner_bias, 0)
    logits = units @ outer + outer_bias
    margins = logits[:size]
    margins[is_pair] -= logits[size:]
    errors = np.nan_to_num(expit(margins) - batch.targets) / size
    errors = np.concatenate([errors, -errors[is_pair]])
    back = errors @ outer.T * (units > 0)
    slopes = (inputs.T @ back, back.sum(axis=0), units.T @ errors, errors.sum(axis=0))
    return [each.astype(np.float32, copy=False) for each in slopes]
