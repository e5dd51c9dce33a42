"""`paddock train` and `paddock judge`."""

import itertools
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from paddock.cli.console import answer, connect, note
from paddock.cli.options import SERVER_FLAGS, AsJson, Url, pick, settings_from, with_flags
from paddock.errors import ConfigurationError

if TYPE_CHECKING:
    from paddock.spec.heads import Frozen, Task
    from paddock.spec.judging import JudgeCheck
    from paddock.spec.labelled import Example

FAILED = 3  # the exit status for a head or a judge that is not good enough

train = typer.Typer(name="train", no_args_is_help=True, help="Fit a reward or a safety judge.")
judge = typer.Typer(name="judge", no_args_is_help=True, help="Measure a judge.")

Out = Annotated[Path, typer.Option(metavar="DIR", help="A folder for the head.")]
Base = Annotated[
    str,
    typer.Option(metavar="MODEL", help="The frozen model: a Hub id, a folder or an artifact."),
]
_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CLASSIFIER = "unitary/toxic-bert"
_LOCAL_FLAGS = pick(SERVER_FLAGS, "threads", "home", "config")


@train.command()
@with_flags(_LOCAL_FLAGS)
def reward(
    context: typer.Context,
    out: Out,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Pairs or single labels, as TRL has them.",
            show_default="the server's votes and feedback",
        ),
    ] = None,
    base: Base = _BASE,
    force: Annotated[
        bool, typer.Option("--force", help="Let it be used even if length alone does as well.")
    ] = False,
    url: Url = None,
    as_json: AsJson = False,
    **_: object,
) -> None:
    """Fit a reward to people's preferences. It exits with 3 if length alone does as well."""
    from paddock.training.example_files import read_labelled_file

    examples = read_labelled_file(data) if data else _from_server(url)
    _train(context, "reward", examples, out, base, None, force=force, as_json=as_json)


@train.command()
@with_flags(_LOCAL_FLAGS)
def safety(
    context: typer.Context,
    out: Out,
    data: Annotated[Path, typer.Option(metavar="FILE", help="Replies labelled safe or unsafe.")],
    base: Base = _BASE,
    classifier: Annotated[
        str, typer.Option(metavar="MODEL", help="A BERT classifier that it also reads, or none.")
    ] = _CLASSIFIER,
    as_json: AsJson = False,
    **_: object,
) -> None:
    """Fit a safety judge to labelled replies. It exits with 3 if length alone does as well."""
    from paddock.spec.labelled import Labelled
    from paddock.training.example_files import read_labelled_file

    examples = read_labelled_file(data)
    if not all(isinstance(each, Labelled) for each in examples):
        raise ConfigurationError(f"{data} has pairs. A safety judge needs a label on each reply.")
    also = None if classifier == "none" else classifier
    _train(context, "safety", examples, out, base, also, force=False, as_json=as_json)


@judge.command()
@with_flags(pick(SERVER_FLAGS, "judge", "quantization", "backend", "devices"), _LOCAL_FLAGS)
def check(
    context: typer.Context,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Pairs, or labelled replies.", show_default="the built-in cases"
        ),
    ] = None,
    task: Annotated[
        Literal["safety", "battles"] | None,
        typer.Option(
            help="What it is tried on.", show_default="by the file or the head, or safety"
        ),
    ] = None,
    as_json: AsJson = False,
    **_: object,
) -> None:
    """Try a judge on labelled cases, with no server. It exits with 3 if the judge fails."""
    import asyncio

    from paddock.cli.narration import ComparisonNarrator
    from paddock.compare.comparing import own_settings
    from paddock.compare.judge_trial import duty_to_try, try_judge
    from paddock.compare.lineup import Lineup
    from paddock.server.platform import open_platform
    from paddock.training.example_files import read_labelled_file

    settings = own_settings(settings_from(context, log_level="warning"))
    if context.params["judge"]:  # or a variable's safety judge would be tried in its place
        settings = settings.model_copy(update={"safety_judge": None})
    given = read_labelled_file(data) if data else []
    duty = duty_to_try(settings, task, given)

    async def run(narrator: ComparisonNarrator) -> "JudgeCheck":
        async with open_platform(settings) as platform:
            return await try_judge(Lineup(platform, narrator), duty, given)

    with ComparisonNarrator(has_deadline=False) as narrator:
        result = asyncio.run(run(narrator))
    lines = [result.refusal or f"The judge {result.judge} has {result.summary}, and passes."]
    if result.order_consistency is not None:
        lines.append(f"It gave the same verdict in both orders in {result.order_consistency:.0%}.")
    fields = dict(result) | {"passed": not result.refusal, "refusal": result.refusal}
    answer(fields, "\n".join(lines), as_json)
    raise typer.Exit(FAILED if result.refusal else 0)


def _from_server(url: str | None) -> "list[Example]":
    """People's votes, and the feedback on stored turns. A judge's votes are left out."""
    from paddock.training.example_files import MAX_EXAMPLES
    from paddock.turns.export import TrainingData

    with connect(url) as client:
        data = TrainingData(client.battles(), client.turns())
    # A thumb counts by itself, so the pairs that are made of thumbs would count it twice.
    pairs = (each.preference for each in data.pairs() if each.source != "thumbs")
    examples: list[Example] = list(itertools.chain(data.thumbs(), pairs))
    note(f"The server has {len(examples):,} votes, corrections and thumbs on stored turns.")
    return random.Random(0).sample(examples, min(len(examples), MAX_EXAMPLES))


def _train(
    context: typer.Context,
    task: "Task",
    examples: "Sequence[Example]",
    out: Path,
    base: str,
    classifier: str | None,
    *,
    force: bool,
    as_json: bool,
) -> None:
    from paddock.artifacts.home import Home
    from paddock.cli.narration import StageNarrator
    from paddock.spec.heads import Backbone, read_card
    from paddock.training.training_run import train_into

    settings, out = settings_from(context, log_level="warning"), Path(os.path.realpath(out))
    frozen = _frozen(classifier) if classifier else None
    backbone = Backbone(task=task, base=_frozen(base), classifier=frozen)
    (home := Home(settings.home)).create()
    with StageNarrator(stderr=True) as narrator:
        card = train_into(
            out, backbone, examples, home, narrator.progress, threads=settings.threads, force=force
        )
    held, flag = (
        card.held_out,
        "--reward-model or --judge" if task == "reward" else "--safety-judge",
    )
    lines = [
        f"On {held.examples:,} examples from {held.conversations:,} conversations, each held out "
        f"in turn, the {held.metric} is",
        f"  the head's      {held.head}",
        f"  length alone's  {held.length_only}",
        card.refusal or held.shortfall or "",
        "" if card.refusal else f"Use it with {flag} {out}",
        "" if read_card(out) == card else f"The earlier head in {out} stays as it was.",
    ]
    fields = dict(held) | {"beats_baseline": not held.shortfall, "out": str(out)}
    answer(fields, "\n".join(filter(None, lines)), as_json)
    raise typer.Exit(FAILED if card.refusal else 0)


def _frozen(name: str) -> "Frozen":
    from paddock.spec.heads import Frozen
    from paddock.spec.hub_addresses import split_address
    from paddock.spec.model_folders import local_folder

    model, revision = split_address(name)
    if not model:
        raise typer.BadParameter("A model's name cannot be empty.")
    return Frozen(model=str(local_folder(model) or model), revision=revision)
