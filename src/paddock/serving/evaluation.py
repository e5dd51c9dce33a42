"""The report on a model's answers to labelled cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from paddock.serving.calibration import Outcome, Scores, fit_temperature, score
from paddock.serving.cases import Case
from paddock.spec.decisions import Decision


@dataclass(frozen=True, slots=True)
class Mistake:
    id: str
    line: int
    expected: str
    top: str
    confidence: float


@dataclass(frozen=True, slots=True)
class Evaluation:
    cases: int
    correct: int
    mean_label_mass: float
    temperature: float
    scores: Scores
    fitted_temperature: float | None
    fitted_scores: Scores | None  # on the cases that it was fitted to, so a little flattering
    mistakes: tuple[Mistake, ...]


def evaluate(cases: Sequence[Case], answers: Sequence[Decision], temperature: float) -> Evaluation:
    """`temperature` is the one at which the answers were asked for."""
    pairs = list(zip(cases, answers, strict=True))
    outcomes = [Outcome(answer.probabilities, case.expected) for case, answer in pairs]
    mistakes = tuple(
        Mistake(case.question.id, case.line, expected, answer.top, max(answer.probabilities))
        for case, answer in pairs
        if (expected := answer.option_ids[case.expected]) != answer.top
    )
    factor = fit_temperature(outcomes)
    return Evaluation(
        cases=len(cases),
        correct=len(cases) - len(mistakes),
        mean_label_mass=fmean(answer.label_mass for answer in answers),
        temperature=temperature,
        scores=score(outcomes),
        fitted_temperature=None if factor is None else temperature * factor,
        fitted_scores=score([o.at_temperature(factor) for o in outcomes]) if factor else None,
        mistakes=mistakes,
    )
