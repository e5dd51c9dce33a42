"""`paddock leaderboard` and `evaluate`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paddock.cli.console import UNKNOWN, answer, connect, note, show_json, tabulate
from paddock.cli.options import AsJson, Url
from paddock.errors import ConflictError, ForbiddenError, StageError

if TYPE_CHECKING:
    from paddock.client import Client
    from paddock.spec.arena import Leaderboard, LeaderboardRow, Panel
    from paddock.spec.judging import JudgeReport
    from paddock.spec.records import SubmissionRecord

Arena = Annotated[
    str | None, typer.Option(metavar="NAME", help="An arena other than the default one.")
]
ByJudge = Annotated[
    bool, typer.Option("--judge", help="Use the judge's votes, in place of people's.")
]
PanelId = Annotated[
    str | None,
    typer.Option("--panel", metavar="ID", help="Use the votes of one judge with one rubric."),
]
Conversations = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="The conversations to play: JSON Lines, CSV, xlsx or text.",
        show_default="built in",
    ),
]
Rubric = Annotated[
    Path | None,
    typer.Option("--rubric", metavar="FILE", help="A file that says what the judge should prefer."),
]

_PATIENT_POLLS = 4

_MAX_PANELS = 10


def leaderboard(
    arena: Arena = None,
    by_judge: ByJudge = False,
    panel: PanelId = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show the first N rows.")] = 100,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show the ratings, from people's votes or from the judge's."""
    with connect(url) as client:
        board = client.leaderboard(
            arena, source="judge" if by_judge else "people", limit=limit, panel=panel
        )
    answer(board, _describe_leaderboard(board), as_json)


def evaluate(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="One model plays the others in its arena. Several play each other.",
            show_default="all of yours in the arena",
        ),
    ] = None,
    battles: Annotated[
        int, typer.Option(min=0, max=2000, help="How many battles each model plays.")
    ] = 64,
    conversations: Conversations = None,
    rubric: Rubric = None,
    safety: Annotated[
        bool, typer.Option("--safety", help="Also measure its safety again.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also measure its speed again.")
    ] = False,
    stop: Annotated[
        bool,
        typer.Option("--stop", help="Cancel the battles and measurements that are still to come."),
    ] = False,
    arena: Arena = None,
    wait: Annotated[bool, typer.Option(help="Follow the work, and show the results.")] = True,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Play battles that a judge model votes on."""
    if stop:
        _stop(url, models or [], arena, as_json)
        return
    wanted = {"battles": battles > 0, "safety": safety, "profile": profile}
    if not (tasks := [name for name in wanted if wanted[name]]):
        raise typer.BadParameter("With --battles 0, give --safety or --profile.")
    order: dict[str, Any] = _order(battles, conversations, rubric) | {"tasks": tasks}
    with connect(url) as client:
        ids = [client.model(name).root for name in models or ()]
        order["opponents"] = ids if len(set(ids)) > 1 else []
        records = [client.evaluate(id, **order) for id in dict.fromkeys(ids)]
        records = records or _for_own(client, arena, partial(client.evaluate, **order))
        if not wait:
            answer(records, "\n".join(record.submission_id for record in records), as_json)
            return
        for record in records:
            _follow(client, record, tasks)
        if battles:
            board = client.leaderboard(records[0].arena, source="judge")
            own = [each.id for each in board.panels if each.rubric == order["rubric"]]
            if rubric and own:
                board = client.leaderboard(board.arena, panel=own[0])
            answer(board, _describe_leaderboard(board), as_json)
        elif as_json:
            show_json([client.submission(record.submission_id) for record in records])


def _order(battles: int, conversations: Path | None, rubric: Path | None) -> dict[str, Any]:
    import random

    from paddock.character.conversation_files import read_conversations
    from paddock.evaluation.judge_prompts import read_rubric

    own = read_conversations(conversations, note) if conversations else []
    return {
        "battles": max(battles, 1),
        "conversations": random.Random(0).sample(own, min(len(own), battles)),
        "rubric": read_rubric(rubric) if rubric else None,
    }


def _stop(url: str | None, models: list[str], arena: str | None, as_json: bool) -> None:
    with connect(url) as client:
        records = [client.stop_evaluation(client.model(name).root) for name in models]
        records = records or _for_own(client, arena, client.stop_evaluation)
    lines = (f"{each.submission_id} has no background work left." for each in records)
    answer(records, "\n".join(lines), as_json)


def _for_own(
    client: "Client", arena: str | None, act: Callable[[str], "SubmissionRecord"]
) -> list["SubmissionRecord"]:
    records, refusal = [], None
    for row in client.leaderboard(arena).rows:
        try:
            if row.status == "deployed":
                records.append(act(row.submission_id))
        except ForbiddenError as error:  # it is someone else's
            refusal = error
    if not records:
        raise refusal or ConflictError("Nothing is deployed in that arena. Use `paddock submit`.")
    return records


def _follow(client: "Client", started: "SubmissionRecord", tasks: list[str]) -> None:
    from paddock.cli.narration import following

    seen = started.logs[-1].number
    with following(stop_with="paddock evaluate --stop") as narrator:
        for polls, record in enumerate(client.follow(started.submission_id, background=True)):
            logs = tuple(entry for entry in record.logs if entry.number > seen)
            narrator.watch(record.model_copy(update={"logs": logs}))
            stages = [stage for stage in record.stages if stage.name in tasks]
            if all(stage.status not in ("waiting", "running") for stage in stages):
                break
            if polls == _PATIENT_POLLS and all(stage.status != "running" for stage in stages):
                narrator.say("  It waits its turn: a server does one evaluation at a time.")
    for stage in stages:
        if stage.status == "failed":
            raise StageError(f"The {stage.name} of {record.submission_id} failed. {stage.error}")


def rating_cells(rating: float | None, low: float | None, high: float | None) -> tuple[str, str]:
    if rating is None or low is None or high is None:
        return UNKNOWN, UNKNOWN
    return f"{rating:.0f}", f"{low:.0f} to {high:.0f}"


def describe_length_effect(elo: float) -> str:
    return (
        f"\nLength is controlled for: a reply twice as long as the other is worth {elo:+.0f} Elo."
    )


def describe_judge(report: "JudgeReport") -> str:
    def share(value: float | None) -> str:
        return UNKNOWN if value is None else f"{value:.0%}"

    lines = [
        f"\nThese {report.battles:,} votes are model-labelled. The judge chose",
        f"  the same in both orders: {share(report.order_consistency)}",
        f"  the longer reply: {share(report.longer_wins)}",
    ]
    if report.shared_battles:
        lines.append(f"  as people did: {share(report.agreement)} of {report.shared_battles:,}")
    return "\n".join(lines)


def _describe_panel(panel: "Panel") -> str:
    rubric = "a rubric that was not recorded" if panel.rubric is None else repr(panel.rubric[:100])
    return f"{panel.id}: {panel.judge}, by {rubric}"


def _describe_leaderboard(board: "Leaderboard") -> str:
    if not board.rows:
        return f"Nothing is deployed in the arena {board.arena}. Add models with `paddock submit`."
    header = ("#", "Submission", "Rating", "95% interval", "Battles", "Won", "Safety", "")
    parts = [tabulate(header, map(_cells, board.rows), "><>>>>><")]
    if board.total > len(board.rows):
        parts.append(f"\nThese are {len(board.rows):,} of {board.total:,}. --limit shows more.")
    if board.panel is not None:
        parts.append(f"\nThe panel is {_describe_panel(board.panel)}")
        if board.panel.check:
            parts.append(f"Its judge has {board.panel.check.summary}.")
        others = [_describe_panel(each) for each in board.panels if each != board.panel]
        parts += [f"--panel {each}" for each in others[:_MAX_PANELS]]
    if not board.num_votes:
        how = "`paddock evaluate`" if board.source == "judge" else "the battle page, or the API"
        parts.append(f"\nThere are no votes yet. They come from {how}.")
    if board.length_effect is not None:
        parts.append(describe_length_effect(board.length_effect))
    if board.judge is not None:
        parts.append(describe_judge(board.judge))
    parts += [f"\nDry run for {each.submission_id}. {each.reason}" for each in board.would_retire]
    return "\n".join(parts)


def _cells(row: "LeaderboardRow") -> tuple[object, ...]:
    notes = (row.status if row.status != "deployed" else "", row.provisional, row.ineligible_reason)
    return (
        row.rank,
        row.submission_id,
        *rating_cells(row.celo_rating, row.celo_ci_low, row.celo_ci_high),
        f"{row.num_battles:,}",
        UNKNOWN if row.win_ratio is None else f"{row.win_ratio:.0%}",
        UNKNOWN if row.family_friendly_score is None else f"{row.family_friendly_score:.2f}",
        ", ".join(filter(None, notes)),
    )
