"""Seeded arenas with known ratings, through the real matchmaking, fit and retirement."""

import numpy as np
import pytest

from paddock.arena.matchmaking import Field, draw_pairs
from paddock.arena.ratings import fit
from paddock.arena.retirement import (
    THRESHOLD,
    Contender,
    choose_retirements,
    evidence_below_field,
)
from paddock.arena.votes import Votes
from paddock.spec.arena import ArenaOptions
from tests.support.arenas import play

TIE_SHARES = pytest.mark.parametrize("tie_share", [0.0, 0.4])
NO_QUOTA = ArenaOptions(battle_quota=0)
MAX_BATTLES = 10_000


def quick_and_full(quick, full):
    return [quick, pytest.param(full, marks=pytest.mark.verify)]


def run_arena(rng, truth, tie_share, rounds=10, battles=150):
    """Each round is matched on the fit of those before it. Two models arrive halfway."""
    models, ratings, columns = [f"m{index}" for index in range(len(truth))], {}, []
    for number in range(rounds):
        present = models if number >= rounds // 2 else models[:-2]
        pairs = draw_pairs(Field.of(present, ratings), rng, battles)
        score = play(rng, truth[pairs.subject] - truth[pairs.opponent], tie_share)
        columns.append((pairs.subject, pairs.opponent, score, np.zeros(battles)))
        votes = Votes(present, *map(np.concatenate, zip(*columns, strict=True)))
        ratings = {rating.model: rating for rating in fit(votes).ratings}
    return list(ratings.values())


@TIE_SHARES
@pytest.mark.parametrize("intervals", quick_and_full(1000, 20_000))
def test_intervals_cover_the_truth_95_times_in_100(tie_share, intervals):
    rng, covered = np.random.default_rng(1), []
    while len(covered) < intervals:
        truth = rng.normal(0, 80, 10)
        ratings = run_arena(rng, truth, tie_share)
        truth += np.mean([rating.rating for rating in ratings]) - truth.mean()
        covered += [r.ci_low <= elo <= r.ci_high for r, elo in zip(ratings, truth, strict=True)]
    print(f"coverage: {np.mean(covered):.2%}")
    assert 0.93 <= np.mean(covered) <= 0.97


def battles_to_retire(rng, shortfall, tie_share, horizon):
    """How many of the test's battles a model lasts, checked after every one; else infinity."""
    truth = np.array([-shortfall, 0, 0, 0, 0])
    field = Field(["model", *"abcd"], 1000 + truth, np.array([60.0, 20, 20, 20, 20]))
    opponents = np.empty(0, dtype=int)
    while len(opponents) < horizon:
        pairs = draw_pairs(field, rng, 2 * horizon)
        opponents = np.append(opponents, pairs.opponent[pairs.uniform & (pairs.subject == 0)])
    scores = play(rng, truth[0] - truth[opponents[:horizon]], tie_share)
    wins, losses = np.cumsum(scores == 1), np.cumsum(scores == 0)
    others = [Contender(name, 1000, horizon) for name in "abcd"]

    def is_retired_after(count):
        tally = {"wins": int(wins[count - 1]), "losses": int(losses[count - 1])}
        return bool(
            choose_retirements([Contender("model", 999, count, **tally), *others], NO_QUOTA)
        )

    # The evidence is computed for every battle at once, and the decision is asked where it counts.
    evidence = evidence_below_field(wins, losses)
    if not is_retired_after(evidence.argmax() + 1):
        return np.inf
    count = np.argmax(evidence >= THRESHOLD) + 1
    assert is_retired_after(count)
    assert not is_retired_after(count - 1)
    return count


@TIE_SHARES
@pytest.mark.parametrize("runs", quick_and_full(200, 4000))
def test_a_model_equal_to_the_field_is_rarely_retired(tie_share, runs):
    rng = np.random.default_rng(2)
    lasted = [battles_to_retire(rng, 0, tie_share, MAX_BATTLES) for _ in range(runs)]
    print(f"retired: {np.isfinite(lasted).mean():.2%}")
    assert np.isfinite(lasted).mean() <= 0.05


@TIE_SHARES
@pytest.mark.parametrize(("shortfall", "limit"), [(100, 250), (25, 2000)])
@pytest.mark.parametrize("runs", quick_and_full(101, 2001))
def test_a_weaker_model_is_retired_soon(tie_share, shortfall, limit, runs):
    rng = np.random.default_rng(3)
    lasted = [battles_to_retire(rng, shortfall, tie_share, 2 * limit) for _ in range(runs)]
    print(f"median: {np.median(lasted):.0f} battles")
    assert np.median(lasted) <= limit
