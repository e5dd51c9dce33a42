"""`paddock decide`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paddock.cli.console import MAX_INPUT_BYTES, answer, connect, note, read_piped_text
from paddock.cli.options import AsJson, Model, Url
from paddock.errors import InvalidRequestError

if TYPE_CHECKING:
    from paddock.decisions.calibration import Evaluation, Scores
    from paddock.spec.decisions import Decision

_LOW_LABEL_MASS = 0.5
_MISTAKES_SHOWN = 10


def decide(
    question: Annotated[str | None, typer.Option("--question", "-q", help="What to ask.")] = None,
    options: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", help="An answer, as ID or ID=DESCRIPTION. Give 2 to 52."),
    ] = None,
    state: Annotated[
        str | None, typer.Option(help="The text to ask about. It may also be piped in.")
    ] = None,
    state_file: Annotated[Path | None, typer.Option(help="A file with that text.")] = None,
    cases: Annotated[
        Path | None,
        typer.Option("--eval", help="Measure accuracy and calibration on a JSON Lines file."),
    ] = None,
    debias: Annotated[
        bool,
        typer.Option("--debias", help="Ask once with each option first, and average the answers."),
    ] = False,
    temperature: Annotated[
        float, typer.Option(min=0.01, max=100, help="Above 1 flattens the probabilities.")
    ] = 1.0,
    model: Model = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Ask a running server a multiple-choice question about a text."""
    with connect(url) as client:
        ask = partial(client.decide, model=model, debias=debias, temperature=temperature)
        if cases is not None:
            if question or options or state or state_file:
                raise typer.BadParameter("With --eval, the file gives the states and questions.")
            report = _evaluate(ask, cases, temperature)
            answer(report, _describe(report), as_json)
        elif question and options:
            made = ask(_read_state(state, state_file), question, list(map(_option, options)))
            answer(made, _tabulate(made), as_json)
            _warn_if_unlabelled(made.label_mass)
        else:
            raise typer.BadParameter("Give --question and two or more --option, or --eval FILE.")


def _read_state(state: str | None, state_file: Path | None) -> str:
    from paddock.user_files import read_text

    if state is not None and state_file is not None:
        raise typer.BadParameter("Give --state or --state-file, not both.")
    if state is not None:
        return state
    if state_file is not None:
        return read_text(state_file, what="state file", max_bytes=MAX_INPUT_BYTES).strip()
    if piped := read_piped_text():
        return piped
    raise typer.BadParameter("Give the text with --state or --state-file, or pipe it in.")


def _option(text: str) -> dict[str, str]:
    name, _, description = text.partition("=")
    return {"id": name.strip(), "description": description.strip()}


def _evaluate(ask: Callable[..., "Decision"], path: Path, temperature: float) -> "Evaluation":
    from rich.console import Console
    from rich.progress import track

    from paddock.decisions.calibration import evaluate
    from paddock.decisions.cases import read_cases

    cases, answers, console = read_cases(path), [], Console(stderr=True)
    quiet = not console.is_terminal
    for case in track(cases, "Deciding", console=console, transient=True, disable=quiet):
        options = {option.id: option.description for option in case.question.options}
        ask_case = partial(ask, debias=True) if case.question.debias else ask
        try:
            answers.append(ask_case(case.state, case.question.question, options))
        except InvalidRequestError as error:
            raise type(error)(f"{path}, line {case.line}: {error}") from error
    report = evaluate(cases, answers, temperature)
    _warn_if_unlabelled(report.mean_label_mass)
    return report


def _warn_if_unlabelled(label_mass: float) -> None:
    if label_mass < _LOW_LABEL_MASS:
        note(
            f"Warning: the model gave only {label_mass:.0%} of its probability to the options at "
            "all, so trust this little. A larger model follows the question better."
        )


def _tabulate(made: "Decision") -> str:
    rows = zip(made.option_ids, made.probabilities, strict=True)
    return "\n".join(f"{'*' if name == made.top else ' '} {p:.3f}  {name}" for name, p in rows)


def _describe(report: "Evaluation") -> str:
    def row(name: str, temperature: float, scores: "Scores") -> str:
        return f"{name:8}{temperature:11.2f}{scores.ece:8.3f}{scores.nll:8.3f}{scores.brier:8.3f}"

    lines = [
        f"Accuracy {report.scores.accuracy:.1%} ({report.correct} of {report.cases})",
        "",
        f"{'':8}{'Temperature':>11}{'ECE':>8}{'NLL':>8}{'Brier':>8}",
        row("As asked", report.temperature, report.scores),
    ]
    if report.fitted_temperature and report.fitted_scores:
        lines.append(row("Fitted", report.fitted_temperature, report.fitted_scores))
    elif report.mistakes:
        lines.append("No temperature fits: the answers are too close to chance.")
    else:
        lines.append("No temperature fits: that needs some cases that the model gets wrong.")
    if report.mistakes:
        lines += ["", "Most confident mistakes (--json lists all):"]
        surest = sorted(report.mistakes, key=lambda mistake: -mistake.confidence)
        lines += [
            f"  line {each.line}: {each.top} at {each.confidence:.2f}, expected {each.expected}"
            for each in surest[:_MISTAKES_SHOWN]
        ]
    return "\n".join(lines)
