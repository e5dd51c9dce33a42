import csv
import math

import numpy as np
import pytest

from paddock.arena.ratings import anchor, deviation, fit
from paddock.arena.vote_file import read_votes
from paddock.arena.votes import Votes
from paddock.errors import InvalidRequestError
from tests.support.arenas import random_votes, votes_of

EVEN = (("a", "b", "left", 100), ("a", "b", "right", 100))


def by_model(votes, **options):
    return {rating.model: rating for rating in fit(votes, **options).ratings}


def test_two_models_match_the_closed_form_with_a_tie_as_half_a_win():
    votes = votes_of(("a", "b", "left", 6000), ("b", "a", "left", 1000), ("a", "b", "tie", 3000))
    a, b = fit(votes, prior=False).ratings
    assert a.rating - b.rating == pytest.approx(400 * math.log10(3), abs=1e-4)
    assert (a.rating + b.rating, a.num_battles, a.num_wins) == (pytest.approx(2000), 10_000, 7500)
    spread = np.std([1] * 6 + [0] + [0.5] * 3)
    gap_error = spread / 100 / (0.75 * 0.25) * 400 / math.log(10)
    assert deviation(a) == pytest.approx(gap_error / 2, rel=1e-3)


def test_neither_the_order_of_votes_nor_their_sides_matter():
    rng = np.random.default_rng(0)
    votes = random_votes(rng, rng.normal(0, 150, 12), 60, tie_share=0.2)
    winners = {1: "right", 0.5: "tie", 0: "left"}
    shuffled = Votes.from_rows(
        (f"m{votes.right[i]}", f"m{votes.left[i]}", winners[votes.score[i]], 0.0)
        for i in rng.permutation(len(votes))
    )
    again = by_model(shuffled)
    for model, rating in by_model(votes).items():
        assert again[model].model_dump() == pytest.approx(rating.model_dump())


def test_models_that_votes_do_not_bound_are_finite_and_marked():
    loose = (("top", "a", "left", 500), ("a", "bottom", "left", 5), ("x", "y", "tie", 3))
    ratings = by_model(votes_of(*EVEN, *loose))
    assert {model: rating.provisional for model, rating in ratings.items()} == {
        "a": None,
        "b": None,
        "top": "unbeaten",
        "bottom": "winless",
        "x": "unconnected",
        "y": "unconnected",
    }
    assert 1500 < ratings["top"].ci_low < ratings["top"].ci_high < 3500
    assert deviation(ratings["x"]) > 300
    assert deviation(ratings["b"]) == pytest.approx(deviation(by_model(votes_of(*EVEN))["b"]), 0.01)
    with pytest.raises(InvalidRequestError, match="'bottom' is winless"):
        fit(votes_of(*EVEN, *loose), prior=False)


@pytest.mark.parametrize("winner", ["left", "tie"])
def test_a_few_votes_that_agree_still_give_a_wide_interval(winner):
    a, _ = fit(votes_of(("a", "b", winner, 3))).ratings
    assert a.ci_low < 1000 < a.ci_high
    assert deviation(a) > 60


def test_length_control_takes_back_what_wordiness_won():
    votes = random_votes(
        np.random.default_rng(1),
        np.zeros(3),
        30_000,
        elo_per_length_gap=300,
        wordiness=np.array([0.3, 0, 0]),
    )
    assert fit(votes).ratings[0].rating > 1050
    controlled = fit(votes, control_length=True)
    assert controlled.ratings[0].ci_low < 1000 < controlled.ratings[0].ci_high
    assert controlled.length_effect == pytest.approx(100, abs=10)


def test_weak_newcomers_do_not_lift_the_models_already_rated():
    newcomers = [("a", f"n{i}", w, n) for i in range(8) for w, n in (("left", 90), ("right", 10))]
    later = fit(votes_of(*EVEN, *newcomers)).ratings
    assert later[0].rating > 1250
    a, b, newcomer, *_ = anchor(later, by_model(votes_of(*EVEN)))
    assert (a.rating, b.rating) == pytest.approx((1000, 1000), abs=1)
    assert newcomer.ci_low < 1000 - 400 * math.log10(9) < newcomer.ci_high


@pytest.mark.parametrize(("prior", "tolerance"), [(True, 2), (False, 0.01)])
def test_ratings_match_an_independent_fit_of_real_votes(shared_dir, prior, tolerance):
    folder = shared_dir / "data" / "votes"
    with (folder / "llmfao-bradley-terry.csv").open() as file:
        expected = {r["item"]: 400 * math.log10(float(r["score"])) for r in csv.DictReader(file)}
    ratings = by_model(read_votes(folder / "llmfao.csv"), prior=prior)
    assert ratings.keys() == expected.keys()
    errors = np.array([ratings[model].rating - elo for model, elo in expected.items()])
    print(f"largest error: {np.abs(errors - errors.mean()).max():.2g} Elo")
    assert np.abs(errors - errors.mean()).max() < tolerance
