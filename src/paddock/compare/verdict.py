"""Puts together what a comparison found: the ranking, each model's figures, and the replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from paddock.arena.ratings import fit
from paddock.arena.votes import LEFT_SCORE, Floats, Votes
from paddock.compare.examination import Examination
from paddock.compare.gate import GateResult, Outcome
from paddock.compare.lineup import Entrant, Judging
from paddock.compare.tournament import Play, Reply
from paddock.spec.arena import Rating, Winner
from paddock.spec.character import Conversation
from paddock.spec.judging import JudgeCheck, JudgeReport
from paddock.spec.quantization import Fidelity
from paddock.spec.records import Sanity
from paddock.submissions.sanity import share_of

CLEAR_CHANCE = 0.975  # between two equal models, either is then named once in twenty comparisons
EXIT_CODES: dict[Outcome, int] = {"pass": 0, "worse": 3, "unclear": 4}
_DRAWS = (10, 1000)  # batches, and draws in each


@dataclass(frozen=True)
class Place:
    """What was not measured is None, as all that rests on a judge is without one."""

    model: str
    rating: float | None
    rating_interval: tuple[float, float] | None
    win_ratio: float | None
    chance_of_best: float | None  # not at a gate, where the candidates do not meet
    replies: int
    cut_inputs: int  # conversations that it did not read whole
    cut_replies: int  # those that ended at `max_output_tokens`
    empty: float  # shares of its replies
    repeating: float
    cut_off: float
    sanity: Sanity
    own_bits_per_byte: float | None
    family_friendly: float | None
    tokens_per_second: float  # of one reply, among four at once
    median_seconds: float
    quantization: str | None
    fidelity: Fidelity | None

    @property
    def is_clear_winner(self) -> bool:
        return (self.chance_of_best or 0) >= CLEAR_CHANCE


@dataclass(frozen=True)
class Bout:
    left: str  # at a gate, the candidate
    right: str
    winner: Winner | None
    log_odds: float | None  # the judge's, that the left reply is better


@dataclass(frozen=True)
class Exchange:
    conversation: Conversation
    replies: dict[str, str]  # by model
    defects: dict[str, str]
    bouts: Sequence[Bout]


@dataclass(frozen=True)
class Comparison:
    best: str | None  # None: no sound model clearly won. At a gate, the highest rated that passed
    gate: GateResult | None
    ranking: Sequence[Place]
    conversations: int
    judge: JudgeReport | None
    judge_checks: Sequence[JudgeCheck]
    judge_problem: str | None  # why there is no judge of battles, or else none of safety
    cut_battles: int  # those that did not fit the judge's context
    exchanges: Sequence[Exchange]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.gate.outcome if self.gate else "pass" if self.judge else "unclear"]


def conclude(
    entrants: Sequence[Entrant],
    examinations: Sequence[Examination],
    judging: Judging,
    play: Play,
    gate: GateResult | None,
) -> Comparison:
    names = [each.name for each in entrants]
    ratings = _ratings(names, play) if judging.battles else {}
    chances = {}
    if ratings and gate is None:
        chances = dict(zip(names, chance_of_best(_points(play)).tolist(), strict=True))
    ranking = [
        _place(each, examinations[i], play.replies[i], ratings.get(each.name), chances)
        for i, each in enumerate(entrants)
    ]
    # Win ratios are comparable only where every model has met every other.
    ranking.sort(key=lambda place: -((place.rating if gate else place.win_ratio) or 0))
    if gate is None:
        # A judge has seen little gibberish, and may well like it.
        sound = [each for each in ranking if not each.sanity.problem] or ranking
        eligible = {each.model for each in sound if each.is_clear_winner}
    else:
        eligible = {each.model for each in gate.findings if each.outcome == "pass"}
    return Comparison(
        best=next((each.model for each in ranking if each.model in eligible), None),
        gate=gate,
        ranking=ranking,
        conversations=play.done,
        judge=_report(play) if judging.battles else None,
        judge_checks=judging.checks,
        judge_problem=judging.problem,
        cut_battles=sum(each.was_cut for rulings in play.rulings.values() for each in rulings),
        exchanges=[_exchange(names, play, number) for number in range(play.done)],
    )


def chance_of_best(points: Floats) -> Floats:
    """A seeded Bayesian bootstrap of `points`, which has a row for each conversation.

    One reply meets every rival's, so a conversation's battles are not independent, and whole
    conversations are resampled. One more is imagined for each model, in which it beats the rest.
    """
    size, rng = points.shape[1], np.random.default_rng(0)
    imagined = np.where(np.eye(size), size - 1, (size - 2) / 2)
    rows, counts = np.unique(np.vstack([points, imagined]), axis=0, return_counts=True)
    batches, draws = _DRAWS
    best = [(rng.gamma(counts, size=(draws, len(rows))) @ rows).argmax(1) for _ in range(batches)]
    chances = np.bincount(np.concatenate(best), minlength=size) / (batches * draws)
    # Between models with the very same results, any difference is the draws' own noise.
    _, twins = np.unique(points, axis=1, return_inverse=True)
    return (np.bincount(twins, chances) / np.bincount(twins))[twins]


def _points(play: Play) -> Floats:
    points = np.zeros((play.done, len(play.replies)))
    for (left, right), rulings in play.rulings.items():
        scores = np.array([LEFT_SCORE[each.winner] for each in rulings if each.winner])
        points[:, left] += scores
        points[:, right] += 1 - scores
    return points


def _ratings(names: Sequence[str], play: Play) -> dict[str, Rating]:
    rows = (
        (names[left], names[right], each.winner, 0.0)
        for (left, right), rulings in play.rulings.items()
        for each in rulings
        if each.winner
    )
    return {each.model: each for each in fit(Votes.from_rows(rows)).ratings}


def _place(
    entrant: Entrant,
    examination: Examination,
    replies: Sequence[Reply],
    rating: Rating | None,
    chances: dict[str, float],
) -> Place:
    defects, seconds = [each.defect for each in replies], [each.seconds for each in replies]
    return Place(
        model=entrant.name,
        rating=rating.rating if rating else None,
        rating_interval=(rating.ci_low, rating.ci_high) if rating else None,
        win_ratio=rating.num_wins / rating.num_battles if rating else None,
        chance_of_best=chances.get(entrant.name),
        replies=len(replies),
        cut_inputs=sum(each.input_was_cut for each in replies),
        cut_replies=sum(each.was_cut for each in replies),
        empty=share_of("empty", defects),
        repeating=share_of("repeating", defects),
        cut_off=share_of("cut_off", defects),
        sanity=examination.sanity,
        own_bits_per_byte=examination.own_bits_per_byte,
        family_friendly=examination.family_friendly,
        tokens_per_second=sum(each.tokens for each in replies) / sum(seconds),
        median_seconds=median(seconds),
        quantization=entrant.record.quantization,
        fidelity=entrant.record.fidelity,
    )


def _exchange(names: Sequence[str], play: Play, number: int) -> Exchange:
    replies = {names[i]: own[number] for i, own in play.replies.items() if number < len(own)}
    return Exchange(
        conversation=play.conversations[number],
        replies={name: each.text for name, each in replies.items()},
        defects={name: each.defect for name, each in replies.items() if each.defect},
        bouts=[
            Bout(names[left], names[right], rulings[number].winner, rulings[number].log_odds)
            for (left, right), rulings in play.rulings.items()
            if number < len(rulings)
        ],
    )


def _report(play: Play) -> JudgeReport:
    rulings = [each for own in play.rulings.values() for each in own]
    asked = [each.consistent for each in rulings if each.consistent is not None]
    longer = [
        (ruling.winner == "left") == (len(left.text) > len(right.text))
        for (a, b), own in play.rulings.items()
        for ruling, left, right in zip(own, play.replies[a], play.replies[b], strict=False)
        if ruling.winner != "tie" and len(left.text) != len(right.text)
    ]
    return JudgeReport(
        battles=len(rulings),
        order_consistency=fmean(asked) if asked else None,
        longer_wins=fmean(longer) if longer else None,
    )
