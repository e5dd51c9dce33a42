"""`paddock list`, `show` and `logs`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from paddock.cli import remote
from paddock.cli.remote import AsJson, Id, Url, connect, show_json

if TYPE_CHECKING:
    from paddock.spec.judging import SafetyScore
    from paddock.spec.records import Stage, SubmissionRecord

_FACTS = (
    *(
        "display_name",
        "developer_uid",
        "model_repo",
        "revision",
        "submissions",
        "aliases",
        "pinned",
    ),
    *("model_architecture", "model_size", "backend", "quantization", "reward_model", "best_of"),
    *("max_input_tokens", "max_output_tokens", "family_friendly_score", "num_battles"),
    *("celo_rating", "ineligible_reason"),
)


def list_(
    everything: Annotated[bool, typer.Option("--all", help="Include the torn down.")] = False,
    search: Annotated[
        str, typer.Option(metavar="TEXT", help="In the id, the name, the repo or the owner.")
    ] = "",
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show the newest N.")] = 100,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List the submissions."""
    from paddock.cli.columns import tabulate
    from paddock.spec.records import Status

    statuses = [each for each in get_args(Status) if everything or each != "torndown"]
    with connect(url) as client:
        found = client.submissions(statuses=statuses, search=search, limit=limit + 1)
    if len(found) > limit:
        found = found[-limit:]
        remote.show(f"These are the newest {limit:,}. --limit shows more.", err=True)
    if as_json:
        return show_json(found)
    if search and not found:
        return remote.show("No submission matches.", err=True)
    if not found:
        return remote.show(
            "There are no submissions. Make one with `paddock submit MODEL`.", err=True
        )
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
    return remote.show(tabulate(header, rows, "<" * len(header)))


def show(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """Show a submission: its status, its stages and what has been measured."""
    with connect(url) as client:
        record = client.submission(id)
    if as_json:
        show_json(record)
    else:
        remote.show("\n\n".join(_sections(record)))


def logs(
    id: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until its work ends.")] = False,
    url: Url = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Print a submission's log."""
    with connect(url) as client:
        for record in client.follow(id, background=True) if follow else [client.submission(id)]:
            for each in record.logs:
                line = (
                    f"{each.timestamp.astimezone():%Y-%m-%d %H:%M:%S} {each.level:<7} {each.entry}"
                )
                remote.show(each.model_dump_json(ensure_ascii=True) if as_json else line)


COMMANDS = (list_, show, logs)


def _sections(record: "SubmissionRecord") -> Iterator[str]:
    from paddock.cli.columns import tabulate

    yield f"{record.submission_id} is {record.status}. {record.status_reason}"
    facts = {name: getattr(record, name) for name in _FACTS}
    if record.fidelity is not None:
        facts["fidelity"] = f"mean KL {record.fidelity.mean_kl:.4f}"
    if (stress := record.stress_check) is not None and stress.percentiles is not None:
        facts["stress_check"] = f"mean {stress.mean:.2f} s, p90 {stress.percentiles[90]:.2f} s"
    if (target := record.throughput_at_target) is not None and target.throughput is not None:
        facts["throughput"] = (
            f"{target.throughput:.2f} requests a second within {target.latency:g} s"
        )
    known = {name: value for name, value in facts.items() if value not in (None, ())}
    yield "\n".join(f"{name:<23}{_plain(value)}" for name, value in known.items())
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
        lines.append(f"The least family-friendly replies, model-labelled by {report.judge}:")
    for each in report.worst:
        said, reply = (" ".join(text.split()) for text in (each.last_message.message, each.reply))
        lines.append(f"{each.family_friendly:.2f}  Message: {said}\n      Reply: {reply}")
    return "\n".join(lines)


def _stage_cells(stage: "Stage") -> tuple[str, ...]:
    from paddock.cli.progress import describe_progress

    progress = stage.progress if stage.status == "running" else None
    note = f"{progress.task}: {describe_progress(progress)}" if progress else stage.error
    seconds = "-" if stage.seconds is None else f"{stage.seconds:.1f}"
    return stage.name, stage.status, str(stage.attempts), seconds, note or ""


def _plain(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    return ", ".join(value) if isinstance(value, tuple) else str(value)
