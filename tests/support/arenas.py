"""Simulated voters, whose true ratings are known."""

import numpy as np

from paddock.arena.votes import Votes


def play(rng, gap, tie_share=0.0):
    """Scores whose mean is the win chance at each Elo gap. Ties thin out only at huge gaps."""
    chance = 1 / (1 + 10 ** (-gap / 400))
    ties = np.minimum(tie_share, 2 * np.minimum(chance, 1 - chance))
    draw = rng.random(len(gap))
    return np.where(draw < ties, 0.5, (draw < chance + ties / 2).astype(float))


def random_votes(rng, truth, count, *, tie_share=0.0, elo_per_length_gap=0.0, wordiness=None):
    size = len(truth)
    left = rng.integers(size, size=count)
    right = (left + rng.integers(1, size, count)) % size
    gap = rng.uniform(-0.3, 0.3, count)
    if wordiness is not None:
        gap += wordiness[left] - wordiness[right]
    score = play(rng, truth[left] - truth[right] + elo_per_length_gap * gap, tie_share)
    return Votes([f"m{index}" for index in range(size)], left, right, score, gap)


def votes_of(*results):
    """Each result is (left, right, winner, how many times)."""
    return Votes.from_rows(
        (left, right, winner, 0.0) for left, right, winner, times in results for _ in range(times)
    )
