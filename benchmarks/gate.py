"""Simulates the gate on candidates whose true scores are known.

See docs/explanations/sequential-tests.md.
"""

import argparse

import numpy as np

from paddock.compare.gate import Decision, Terms, decide

_SCORES = (0.1, 0.25, 0.4, 0.45, 0.5, 0.55, 0.6, 0.75)
_TIES = 0.1


def simulate(
    score: float, ties: float, terms: Terms, *, runs: int, most: int, defects: float = 0.0
) -> list[Decision]:
    """The gate is read after each conversation. Both sides' replies have `defects` that often."""
    rng, decisions = np.random.default_rng(0), []
    chances = (1 - score - ties / 2, ties, score - ties / 2)
    for _ in range(runs):
        own, baselines = rng.binomial(1, defects, (2, most)).astype(float)
        decisions.append(decide(rng.choice((0, 0.5, 1), most, p=chances), own - baselines, terms))
    return decisions


def describe(score: float, decisions: list[Decision]) -> str:
    outcomes = np.array([each.outcome for each in decisions])
    needed = np.array([each.conversations for each in decisions])
    cells = (
        f"{score:.0%}",
        f"{400 * np.log10(score / (1 - score)):+.0f}",
        *(f"{np.mean(outcomes == each):.1%}" for each in ("pass", "worse")),
        *(f"{each:,.0f}" for each in np.percentile(needed, (50, 90))),
        f"{np.mean(needed <= 64):.0%}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gate", description=__doc__)
    parser.add_argument("--margin", type=float, default=Terms.margin)
    parser.add_argument("--error-rate", type=float, default=Terms.error_rate)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--most", type=int, default=3000, help="conversations in a run")
    options = parser.parse_args()
    terms = Terms(options.margin, options.error_rate)
    print("| True score | Elo | Passed | Failed | Median | 90th percentile | Decided within 64 |")
    print("|---" * 7 + "|")
    for score in _SCORES:
        print(describe(score, simulate(score, _TIES, terms, runs=options.runs, most=options.most)))
    [identical] = simulate(0.5, 1, terms, runs=1, most=options.most)
    print(f"An identical model: {identical.outcome}, after {identical.conversations}.")


if __name__ == "__main__":
    main()
