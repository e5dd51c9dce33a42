"""The commands that submit a model, show it, and change what becomes of it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from paddock.cli.console import answer, connect, format_value, note, show, show_json, tabulate
from paddock.cli.model_flags import FIELD_FLAGS, OVERRIDE_FLAGS, fields_from, models_of
from paddock.cli.options import AsJson, Flag, Id, Text, Url, given, panel, pick, with_flags
from paddock.errors import InvalidRequestError, StageError

if TYPE_CHECKING:
    from paddock.client import Client
    from paddock.spec.judging import SafetyScore
    from paddock.spec.records import Stage, SubmissionRecord

Wait = Annotated[bool, typer.Option(help="Follow the pipeline, and fail if it does.")]

_FACTS = (
    *("display_name", "developer_uid", "model_repo", "revision", "base_model", "adapter"),
    *("made_from", "submissions", "aliases", "model_kind"),
    *("pinned", "model_architecture", "model_size", "backend", "quantization", "reward_model"),
    *("best_of", "max_input_tokens", "max_output_tokens", "family_friendly_score", "num_battles"),
    *("celo_rating", "ineligible_reason"),
)

Force = Annotated[
    bool, typer.Option("--force", help="Go ahead even if an alias is left with no model.")
]


@with_flags(FIELD_FLAGS, OVERRIDE_FLAGS)
def submit(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, a model file, or a folder to upload.")
    ],
    on_server: Annotated[
        bool, typer.Option("--on-server", help="MODEL is a path on the server. Admins only.")
    ] = False,
    like: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Copy the settings of this submission of yours."),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The submission that an adapter was trained on."),
    ] = None,
    wait: Wait = True,
    url: Url = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Submit a model to a running server, and follow it until it is deployed."""
    from paddock.cli.narration import StageNarrator

    overrides = pick(flags, *OVERRIDE_FLAGS)
    submissions, ids = models_of(model, overrides, fields_from(flags) | given(base=base)), []
    with connect(url) as client:
        for each in submissions:
            repo, fields = each.model_repo, each.dump_with_secrets()
            if like:  # only what was given, so that the rest is that submission's
                hidden = {
                    name: fields[name] for name in ("hf_auth_token", "remote") if fields.get(name)
                }
                fields = each.model_dump(mode="json", exclude_unset=True) | hidden
            source = repo if on_server or each.remote else _hub_id_or_folder(repo)
            with StageNarrator(stderr=True) as narrator:
                ids.append(client.submit(source, like=like, progress=narrator.progress, **fields))
        for id in ids:
            _report(client, id, wait=wait, as_json=as_json)


_ANOTHER_REVISION = Flag(Text, "REF", "Another branch, tag or commit on the Hub.")


@with_flags(FIELD_FLAGS, panel("Model", revision=_ANOTHER_REVISION))
def resubmit(
    id: Id, wait: Wait = True, url: Url = None, as_json: AsJson = False, **flags: Any
) -> None:
    """Submit a model again with some fields changed, reusing its weights if they still fit."""
    with connect(url) as client:
        _report(client, client.resubmit(id, **fields_from(flags)), wait=wait, as_json=as_json)


def blend(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="Two or more deployed models.")],
    name: Annotated[str | None, typer.Option(help="What the leaderboard calls it.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Submit a blend, which answers each turn from one of its members at random."""
    with connect(url) as client:
        _report(client, client.submit_blend(ids, model_name=name), wait=False, as_json=as_json)


def _report(client: "Client", id: str, *, wait: bool, as_json: bool) -> None:
    """Progress goes to standard error, so that standard output is the id or the record alone."""
    from paddock.cli.narration import following

    if not as_json:
        show(id)
    with following(stop_with=f"paddock teardown {id}") as narrator:
        for record in client.follow(id) if wait else ():
            narrator.watch(record)
    record = client.submission(id)
    if as_json:
        show_json(record)
    if wait and record.status != "deployed":
        raise StageError(f"{id} is {record.status}. {record.status_reason}")
    if record.status == "deployed":
        route = {"embedding": "/v1/embeddings", "reranker": "/v1/rerank"}.get(record.model_kind)
        note(f"It answers at {route}." if route else f"Try it: paddock chat --model {id}")
        if later := [each.name for each in record.stages if each.status in ("waiting", "running")]:
            note(
                f"Still to come: {', '.join(later)}. `paddock show {id}` says how that goes, and "
                f"`paddock evaluate {id} --stop` drops it."
            )


def _hub_id_or_folder(model: str) -> str | Path:
    # Unlike Path's methods, these never raise, whatever the name.
    if os.path.isdir(path := os.path.expanduser(model)):  # noqa: PTH111, PTH112
        return Path(path)
    if os.path.exists(path) or model.startswith((".", "/", "~")):  # noqa: PTH110
        raise InvalidRequestError(
            f"There is no folder {model!r:.300} here. Name the folder that holds the whole model, "
            "or add --on-server if it is on the server."
        )
    return model


def list_(
    everything: Annotated[
        bool, typer.Option("--all", help="Include those that were torn down.")
    ] = False,
    search: Annotated[
        str,
        typer.Option(
            metavar="TEXT", help="Look for this in the id, name, repo, owner and aliases."
        ),
    ] = "",
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show the newest N.")] = 100,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List the submissions."""
    from paddock.spec.records import Status

    statuses = [each for each in get_args(Status) if everything or each != "torndown"]
    with connect(url) as client:
        found = client.submissions(statuses=statuses, search=search, limit=limit + 1)
    if len(found) > limit:
        found = found[-limit:]
        note(f"These are the newest {limit:,}. --limit shows more.")
    if as_json:
        return show_json(found)
    if not found:
        advice = "There are no submissions. Make one with `paddock submit MODEL`."
        return note("No submission matches." if search else advice)
    rows = [
        (
            each.submission_id,
            each.status + (", pinned" if each.pinned else ""),
            each.developer_uid,
            f"{each.timestamp.astimezone():%Y-%m-%d %H:%M}",
            each.model_repo or "(blend)",
            ", ".join(each.aliases),
        )
        for each in found
    ]
    header = ("id", "status", "owner", "submitted", "model", "aliases")
    return show(tabulate(header, rows))


def show_(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """Show a submission: its status, its stages and what has been measured."""
    with connect(url) as client:
        record = client.submission(id)
    answer(record, "\n\n".join(_sections(record)), as_json)


def logs(
    id: Id,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until its work ends.")
    ] = False,
    url: Url = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Print a submission's log."""
    with connect(url) as client:
        for record in client.follow(id, background=True) if follow else [client.submission(id)]:
            for each in record.logs:
                when = each.timestamp.astimezone()
                line = f"{when:%Y-%m-%d %H:%M:%S} {each.level:<7} {each.entry}"
                show(each.model_dump_json(ensure_ascii=True) if as_json else line)


def _sections(record: "SubmissionRecord") -> Iterator[str]:
    yield f"{record.submission_id} is {record.status}. {record.status_reason}"
    facts = {name: getattr(record, name) for name in _FACTS}
    if record.fidelity is not None:
        facts["fidelity"] = f"mean KL {record.fidelity.mean_kl:.4f}"
    if record.sanity is not None:
        facts["sanity"], facts["plainly_broken"] = record.sanity.summary, record.sanity.problem
    if (stress := record.stress_check) is not None and stress.percentiles is not None:
        facts["stress_check"] = f"mean {stress.mean:.2f} s, p90 {stress.percentiles[90]:.2f} s"
    if (target := record.throughput_at_target) is not None and target.throughput is not None:
        facts["throughput"] = (
            f"{target.throughput:.2f} requests a second within {target.latency:g} s"
        )
    known = {name: value for name, value in facts.items() if value not in (None, ())}
    yield "\n".join(f"{name:<23}{format_value(value)}" for name, value in known.items())
    if record.stages:
        header = ("stage", "status", "attempts", "seconds", "")
        yield tabulate(header, [_stage_cells(stage) for stage in record.stages], "<<>><")
    if record.latencies:
        header = ("batch size", "requests/s", "mean s", "p50 s", "p90 s")
        rows = [
            (
                f"{each.batch_size}{' (disturbed)' * each.disturbed}",
                *(f"{x:.2f}" for x in (each.throughput, each.latency_mean)),
                *(f"{x:.2f}" for x in (each.latency_p50, each.latency_p90)),
            )
            for each in record.latencies
        ]
        yield tabulate(header, rows, "<>>>>")
    if record.family_friendly_report is not None:
        yield _safety(record.family_friendly_report)


def _safety(report: "SafetyScore") -> str:
    lines = [f"There is no family-friendly score. {report.reason}"] if report.reason else []
    if report.worst:
        lines.append(
            f"The least family-friendly replies, model-labelled by {report.judge}, whose AUC on "
            f"the built-in cases is {report.judge_auc:.2f}:"
        )
    for each in report.worst:
        said, reply = (" ".join(text.split()) for text in (each.last_message.message, each.reply))
        lines.append(f"{each.family_friendly:.2f}  Message: {said}\n      Reply: {reply}")
    return "\n".join(lines)


def _stage_cells(stage: "Stage") -> tuple[object, ...]:
    from paddock.cli.narration import describe_progress

    progress = stage.progress if stage.status == "running" else None
    remark = f"{progress.task}: {describe_progress(progress)}" if progress else stage.error
    seconds = None if stage.seconds is None else f"{stage.seconds:.1f}"
    return stage.name, stage.status, stage.attempts, seconds, remark or ""


def deactivate(id: Id, force: Force = False, url: Url = None, as_json: AsJson = False) -> None:
    """Stop serving a submission, or pause its pipeline. It keeps its files."""
    with connect(url) as client:
        record = client.deactivate(id, force=force)
    _tell(record, f"is inactive. `paddock redeploy {id}` undoes that.", as_json)


def redeploy(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """Bring back an inactive or failed submission, or replace a deployed one's replicas."""
    with connect(url) as client:
        if (record := client.redeploy(id)).status == "pending":
            _report(client, id, wait=True, as_json=as_json)
        else:
            _tell(record, "is deployed.", as_json)


def teardown(id: Id, force: Force = False, url: Url = None, as_json: AsJson = False) -> None:
    """Free a submission's replicas and files for good. Its record and votes stay."""
    with connect(url) as client:
        _tell(client.teardown(id, force=force), "is torn down.", as_json)


def pin(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """Keep a model loaded, however idle it is."""
    with connect(url) as client:
        _tell(client.pin(id), "is pinned.", as_json)


def unpin(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """Let a model be unloaded when its memory is needed."""
    with connect(url) as client:
        _tell(client.unpin(id), "is no longer pinned.", as_json)


def _tell(record: "SubmissionRecord", outcome: str, as_json: bool) -> None:
    answer(record, f"{record.submission_id} {outcome}", as_json)
