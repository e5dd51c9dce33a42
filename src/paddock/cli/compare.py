"""`paddock compare`."""

import math
import os
import re
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paddock.cli.arena import Conversations, Rubric, describe_judge
from paddock.cli.console import INTERRUPTED, answer, note, tabulate
from paddock.cli.model_flags import FIELD_FLAGS, fields_from, models_of
from paddock.cli.options import SERVER_FLAGS, AsJson, given, pick, settings_from, with_flags

if TYPE_CHECKING:
    from paddock.character.conversation_files import ConversationRow
    from paddock.compare.verdict import Comparison
    from paddock.spec.submission import Submission

MAX_MODELS = 16

_MOST_COLUMNS = 3  # that are headed by the models' names
_REPLIES_SHOWN = (3, 200)  # conversations, and characters of each text
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d*\.?\d+)\s*(h|m|s)(?:ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?\s*"
_RECIPE = ("temperature", "max_input_tokens", "max_output_tokens", "reward_model", "reward_label")
_SETTINGS = (
    "judge",
    "safety_judge",
    "quantization",
    "backend",
    "max_kl",
    "threads",
    "max_context",
    "kv_cache_mb",
)


@with_flags(
    pick(FIELD_FLAGS, *_RECIPE, "assignments", "hf_token_file"),
    pick(SERVER_FLAGS, *_SETTINGS, "devices", "home", "config"),
)
def compare(
    context: typer.Context,
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="Hub ids, folders, a trainer's output folders, model files, or URL#NAME for a "
            "model on a running server.",
        ),
    ],
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Exit with 0 if a model is no worse than this one, 3 if all are worse, and 4 if "
            "it cannot be told.",
        ),
    ] = None,
    margin: Annotated[
        float | None,
        typer.Option(
            min=0.01,
            max=0.4,
            metavar="SHARE",
            show_default="0.1",
            help="With 0.1, a model must win over 40% of its battles with the baseline to pass.",
        ),
    ] = None,
    error_rate: Annotated[
        float | None,
        typer.Option(
            min=1e-6,
            max=0.25,
            metavar="CHANCE",
            show_default="0.05",
            help="The chance of a false pass, and of a false failure.",
        ),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the result as one HTML page.")
    ] = None,
    conversations: Conversations = None,
    card: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A character card, as JSON or PNG, for the models to play."
        ),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Use at most so many conversations.")
    ] = None,
    span: Annotated[
        str | None,
        typer.Option(
            "--time",
            metavar="SPAN",
            help="Stop in time, as in 2h or 45m. Preparing and checking the models and the judge, "
            "and the first four conversations, are never cut short.",
        ),
    ] = None,
    rubric_file: Rubric = None,
    best_of: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="How many candidates to write for each reply.",
            show_default="a model file's, or 1",
        ),
    ] = None,
    no_judge: Annotated[
        bool, typer.Option("--no-judge", help="Give only the replies and what needs no judge.")
    ] = False,
    key_file: Annotated[
        Path | None,
        typer.Option(
            "--remote-key-file", metavar="FILE", help="A file with the key for a URL#NAME."
        ),
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Say which model is best, or whether one is no worse than a baseline.

    It needs no server. If it is interrupted, the same command goes on where it stopped.
    """
    deadline = time.monotonic() + (_seconds(span) if span else float("inf"))
    terms = given(margin=margin, error_rate=error_rate)
    if terms and baseline is None:
        raise typer.BadParameter("--margin and --error-rate need --baseline.")
    if any(map(math.isnan, terms.values())):
        raise typer.BadParameter("--margin and --error-rate must be numbers.")

    import asyncio

    from paddock.cli.narration import ComparisonNarrator
    from paddock.compare import comparing
    from paddock.compare.gate import Terms
    from paddock.compare.report import check_writable, write_report
    from paddock.server.platform import open_platform

    settings = comparing.own_settings(settings_from(context, log_level="warning"))
    plan = comparing.Plan(
        _submissions(models, fields_from(flags | {"best_of": best_of}), baseline, key_file),
        _examples(conversations, card),
        gate=None if baseline is None else Terms(**terms),
        limit=limit,
        deadline=deadline,
        wants_judge=not no_judge,
    )
    if report:
        check_writable(report)

    async def run(narrator: ComparisonNarrator) -> "Comparison":
        if task := asyncio.current_task():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with open_platform(settings) as platform:
            return await comparing.compare(platform, plan, narrator)

    try:
        with ComparisonNarrator(has_deadline=span is not None) as narrator:
            narrator.say(f"Models and results are kept in {settings.home}")
            result = asyncio.run(run(narrator))
    except (KeyboardInterrupt, asyncio.CancelledError):
        note("\nStopped. The same command resumes from here.")
        raise typer.Exit(INTERRUPTED) from None
    answer(result, _describe(result), as_json)
    if report:
        write_report(result, report)
        note(f"The report is in {report}")
    raise typer.Exit(result.exit_code)


def _seconds(span: str) -> float:
    span = span.strip().lower()[:100]
    if not re.fullmatch(f"(?:{_SPAN})+", span):
        raise typer.BadParameter("Write a time such as 2h, 45m or 1h30m.", param_hint="--time")
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_SPAN, span))


def _examples(file: Path | None, card: Path | None) -> "list[ConversationRow]":
    from paddock.character.cards import read_card
    from paddock.character.conversation_files import ConversationRow, read_conversation_rows
    from paddock.compare.comparing import with_character
    from paddock.evaluation.builtin import battle_conversations

    examples = (
        read_conversation_rows(file, note)
        if file
        else list(map(ConversationRow, battle_conversations()))
    )
    if card is None:
        return examples
    asked = [each.conversation for each in examples]
    return list(
        map(ConversationRow, with_character(read_card(card), asked, openings_only=not file))
    )


def _submissions(
    models: Sequence[str],
    fields: Mapping[str, Any],
    baseline: str | None = None,
    key_file: Path | None = None,
) -> dict[str, "Submission"]:
    """By the names to show, with any baseline last. The flags' `fields` beat a model file's."""
    servers = {_origin(each) for each in (*models, baseline or "") if _is_url(each)}
    if key_file and len(servers) != 1:
        raise typer.BadParameter(
            "--remote-key-file is for the URL#NAME models of one server. With several servers, "
            "give each one's key in a model file."
        )
    found = [
        each for model in models for one in _saves(model) for each in _read(one, fields, key_file)
    ]
    if baseline is not None:
        if len(own := _read(baseline, fields, key_file)) > 1:
            raise typer.BadParameter(f"{baseline} has {len(own)} models, and a baseline is one.")
        found += own
    if not 2 <= len(found) <= MAX_MODELS:
        raise typer.BadParameter(f"Name from 2 to {MAX_MODELS} models, not {len(found)}.")
    named: dict[str, Submission] = {}
    for name, each in found:
        params = each.generation_params
        if "best_of" not in params.model_fields_set:
            params = params.model_copy(update={"best_of": 1})
        while name in named:
            name = f"{name} ({len(named) + 1})"
        named[name] = each.model_copy(update={"generation_params": params, "arena": None})
    return named


def _saves(model: str) -> list[str]:
    """A trainer's output folder stands for its checkpoints, and its final model if it has one."""
    from paddock.spec.model_folders import checkpoints_of, holds_model, local_folder

    if (run := local_folder(model)) is None:
        return [model]
    saves = [
        f"{model.rstrip('/')}/{each.name}" for each in checkpoints_of(run) if holds_model(each)
    ]
    return [*saves, model] if holds_model(run) or not saves else saves


def _read(
    model: str, fields: Mapping[str, Any], key_file: Path | None
) -> "list[tuple[str, Submission]]":
    if not _is_url(model):
        found = models_of(model, {}, fields)
        return [(model if len(found) == 1 else x.model_name or x.model_repo, x) for x in found]

    from paddock.client.transport import DEFAULT_URL
    from paddock.settings import read_key
    from paddock.spec.submission import Submission

    url, _, name = model.partition("#")
    key = read_key(key_file, "remote key file") if key_file else None
    if key is None and _origin(url) == _origin(os.environ.get("PADDOCK_URL") or DEFAULT_URL):
        key = os.environ.get("PADDOCK_API_KEY")
    recipe = {field: fields[field] for field in fields.keys() - {"quantization", "backend"}}
    remote = {"model_repo": name or "default", "remote": {"url": url, "api_key": key}}
    return [(model, Submission.parse(recipe | remote))]


def _is_url(model: str) -> bool:
    return model.startswith(("http://", "https://"))


def _origin(url: str) -> str:
    return "/".join(re.split("[/#?]", url.strip() if "://" in url else f"http://{url}")[:3])


def _describe(result: "Comparison") -> str:
    from paddock.compare import wording

    sections = []
    if result.judge:
        sections.append(f"{_ranking(result)}\n{describe_judge(result.judge)}")
    trusted = (each for each in result.judge_checks if not each.refusal)
    sections.append("\n".join(f"The judge {each.judge} has {each.summary}." for each in trusted))
    labels, cells = zip(*wording.figures(result), strict=True)
    header = ("", *(each.model for each in result.ranking))
    if len(result.ranking) > _MOST_COLUMNS:
        sections.append("\n".join(f"{n}. {model}" for n, model in enumerate(header) if n))
        header = ("", *(f"{n}." for n in range(1, len(header))))
    rows = [(label, *own) for label, own in zip(labels, cells, strict=True)]
    sections.append(tabulate(header, rows, "<" + ">" * len(result.ranking)))
    if result.judge is None:
        sections += _replies(result)
    sections.append("\n".join(wording.warnings(result)))
    if result.gate:
        lines = (
            f"{f.model} {wording.OUTCOMES[f.outcome]}. {f.reason}" for f in result.gate.findings
        )
        sections += [wording.terms(result.gate), "\n".join(lines)]
    return "\n\n".join(filter(None, [*sections, wording.verdict(result)]))


def _ranking(result: "Comparison") -> str:
    header = ["Model", "Rating", "Won"]
    rows = [[each.model, f"{each.rating:.0f}", f"{each.win_ratio:.0%}"] for each in result.ranking]
    if result.gate is None:
        header.append("Chance of being best")
        for row, each in zip(rows, result.ranking, strict=True):
            row.append(f"{each.chance_of_best:.1%}")
    return tabulate(header, rows, "<>>>")


def _replies(result: "Comparison") -> Iterator[str]:
    from paddock.compare.wording import worst_first

    def brief(text: str) -> str:
        line = " ".join(text.split())
        return line if len(line) <= characters else f"{line[:characters]}..."

    conversations, characters = _REPLIES_SHOWN
    for each in worst_first(result)[:conversations]:
        replies = (f"  {model}: {brief(text)}" for model, text in each.replies.items())
        yield "\n".join([brief(each.conversation.chat_history[-1].message), *replies])
    yield "--report and --json have more of the replies, in full."
