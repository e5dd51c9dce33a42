"""A comparison in words, as both the terminal and the report give it."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from paddock.arena.votes import LEFT_SCORE
from paddock.compare.gate import Finding, GateResult
from paddock.compare.verdict import Comparison, Exchange, Place
from paddock.http.figures import counted

T = TypeVar("T")

NOT_MEASURED = "not measured"
OUTCOMES = {"pass": "passes", "worse": "is worse", "unclear": "is undecided"}

_SURE = 20.0  # log-odds for a battle that an empty reply lost


def verdict(result: Comparison) -> str:
    after = f"after {counted(result.conversations, 'conversation')}"
    if result.gate is not None:
        return _gate_verdict(result.gate, result.best)
    if result.judge is None:
        return f"With no judge there is no ranking, {after}."
    if result.best:
        return f"{result.best} is the best, {after}."
    if winner := next((each.model for each in result.ranking if each.is_clear_winner), None):
        return f"The judge prefers {winner}, {after}. It is plainly broken, so none is named best."
    return f"It is too close to call, {after}."


def _gate_verdict(gate: GateResult, best: str | None) -> str:
    first, *others = gate.findings
    if gate.outcome == "pass":
        own = next(each for each in gate.findings if each.model == best)
        return f"{best} is no worse than {gate.baseline}, {_after(own)}."
    if gate.outcome == "worse":
        if others:
            return f"All {len(gate.findings)} candidates are worse than {gate.baseline}."
        return f"{first.model} is worse than {gate.baseline}, {_after(first)}."
    longest = max(gate.findings, key=lambda each: each.conversations)
    subject = "any candidate" if others else first.model
    return f"It is unclear whether {subject} is as good as {gate.baseline}, {_after(longest)}."


def _after(finding: Finding) -> str:
    return f"after {counted(finding.conversations, 'conversation')}"


def terms(gate: GateResult) -> str:
    return (
        "A score is the share of conversations won against the baseline, with a tie as half. "
        f"The chance of passing a model whose true score is {0.5 - gate.terms.margin:.1%} or less, "
        f"or of failing one that is as good as the baseline, is at most "
        f"{100 * gate.terms.error_rate:g}%."
    )


def figures(result: Comparison) -> list[tuple[str, list[str]]]:
    """Each row has its label, and a cell for each model in the ranking."""

    def row(label: str, of: Callable[[Place], T | None], form: str) -> tuple[str, list[str]]:
        values = map(of, result.ranking)
        return label, [NOT_MEASURED if each is None else form.format(each) for each in values]

    optional = [
        row("Loss on your answers, bits a byte", lambda p: p.own_bits_per_byte, "{:.3f}"),
        row("Family-friendly, model-labelled", lambda p: p.family_friendly, "{:.2f}"),
    ]
    return [
        row("Loss on built-in answers, bits a byte", lambda p: p.sanity.bits_per_byte, "{:.3f}"),
        *(each for each in optional if set(each[1]) != {NOT_MEASURED}),
        row("Replies", lambda p: p.replies, "{:,}"),
        row("Empty", lambda p: p.empty, "{:.0%}"),
        row("Repeating", lambda p: p.repeating, "{:.0%}"),
        row("Cut off", lambda p: p.cut_off, "{:.0%}"),
        row("Tokens a second, in one reply", lambda p: p.tokens_per_second, "{:,.1f}"),
        row("Median seconds a reply", lambda p: p.median_seconds, "{:.2f}"),
        row("Quantization", lambda p: p.quantization, "{}"),
        row("Quantization loss, mean KL", lambda p: p.fidelity, "{0.mean_kl:.4f}"),
    ]


def warnings(result: Comparison) -> Iterator[str]:
    if result.judge_problem:
        missing = "Safety was not compared" if result.judge else "There was no judge"
        yield f"{missing}. {result.judge_problem}"
    explained = {each.reason for each in result.gate.findings} if result.gate else set()
    for each in result.ranking:
        if (problem := each.sanity.problem) and not any(problem in said for said in explained):
            yield f"{each.model} is plainly broken. {problem}"
        if each.cut_inputs:
            yield (
                f"{each.model} read only part of {each.cut_inputs:,} of the conversations. Raise "
                "--max-input-tokens or --max-context."
            )
        if each.cut_replies:
            yield (
                f"{each.model} had {each.cut_replies:,} of its replies cut short. Raise "
                "--max-output-tokens."
            )
    if result.cut_battles:
        yield (
            f"The judge read only part of {result.cut_battles:,} of the battles. Raise "
            "--max-context, or name a --judge with a longer context."
        )
    if result.gate and result.gate.outcome == "unclear" and result.judge:
        yield "To decide it, give more --conversations or more --time, or a wider --margin."


def worst_first(result: Comparison) -> list[Exchange]:
    """At a gate, by the worst that a candidate did. Otherwise, by how the leader did."""
    baseline = result.gate.baseline if result.gate else None
    subjects = {each.model for each in result.ranking} - {baseline}
    if result.gate is None and result.judge:
        subjects = {result.ranking[0].model}

    def standing(exchange: Exchange) -> tuple[float, bool, bool]:
        odds = []
        for bout in exchange.bouts:
            left = bout.log_odds
            if left is None:
                left = {"left": _SURE, "right": -_SURE}.get(bout.winner or "tie", 0.0)
            odds += [left] * (bout.left in subjects) + [-left] * (bout.right in subjects)
        has_new_defect = baseline not in exchange.defects and subjects & exchange.defects.keys()
        return min(odds), not has_new_defect, len(set(exchange.replies.values())) == 1

    return sorted(result.exchanges, key=standing)


def points(exchange: Exchange, model: str) -> tuple[float, int]:
    """The battles that a model's reply won, with a tie as half, and those that were decided."""
    scores = [
        LEFT_SCORE[bout.winner] if model == bout.left else 1 - LEFT_SCORE[bout.winner]
        for bout in exchange.bouts
        if bout.winner and model in (bout.left, bout.right)
    ]
    return sum(scores), len(scores)
