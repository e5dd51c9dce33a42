"""An operator's commands: `paddock doctor`, `cluster` and `keys`."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.filesize import decimal as format_bytes

from paddock.cli.console import answer, connect, format_value, note, show, tabulate
from paddock.cli.options import (
    SERVER_FLAGS,
    AsJson,
    Count,
    Flag,
    Url,
    panel,
    settings_from,
    with_flags,
)
from paddock.errors import ConfigurationError

if TYPE_CHECKING:
    from paddock.spec.cluster import ModelReplicas


@with_flags(SERVER_FLAGS)
def doctor(context: typer.Context, as_json: AsJson = False, **_: object) -> None:
    """Show what this machine offers, and what would keep a server from starting on it.

    It takes the options of `serve`, changes nothing, and exits with status 1 on a problem.
    """
    from paddock.admin.doctor import Checkup

    checkup = Checkup()
    checkup.examine_machine()
    try:
        settings = settings_from(context)
    except ConfigurationError as error:
        checkup.problems += error.message.splitlines()
    else:
        checkup.examine_settings(settings)
    lines = [_fact(name, value) for name, value in checkup.facts.items()]
    lines.append("" if checkup.problems else "\nNo problem found.")
    answer(checkup.facts | {"problems": checkup.problems}, "\n".join(lines), as_json)
    for problem in checkup.problems:
        note(f"Problem: {problem}")
    raise typer.Exit(1 if checkup.problems else 0)


def _fact(name: str, value: object) -> str:
    if isinstance(value, int) and name.endswith("_bytes"):
        value = format_bytes(value)
    return f"{name.removesuffix('_bytes').replace('_', ' '):<26}{format_value(value)}"


def cluster(url: Url = None, as_json: AsJson = False) -> None:
    """Show the nodes, their use, what waits for room, and each model's replicas."""
    from paddock.spec.cluster import describe_resources as words

    with connect(url) as client:
        report = client.cluster()
    tables: dict[tuple[str, ...], list[Sequence[object]]] = {
        ("NODE TYPE", "HEALTHY", "PENDING", "FAILED", "LIMIT", "EACH"): [
            (g.node_type, g.healthy, g.pending, g.failed, g.max_nodes, words(g.resources))
            for g in report.nodes
        ],
        ("RESOURCE", "USED", "TOTAL"): [
            (use.name, f"{use.used:.10g}", f"{use.total:.10g}") for use in report.resources
        ],
        ("WAITING", "EACH NEEDS"): [(each.count, words(each.resources)) for each in report.demand],
        ("MODEL", "TARGET", "BOUNDS", "REPLICAS"): list(map(_model_row, report.models)),
    }
    parts = (tabulate(header, rows) for header, rows in tables.items() if rows)
    answer(report, "\n\n".join([f"Runtime: {report.runtime}", *parts]), as_json)


def _model_row(model: "ModelReplicas") -> tuple[object, ...]:
    states = Counter(replica.state for replica in model.replicas)
    replicas = ", ".join(f"{count} {state}" for state, count in states.items()) or "none"
    why = f" ({model.waiting_for})" if model.waiting_for else ""
    name = model.name + (f" and {len(model.shared_with)} more" if model.shared_with else "")
    return name, model.target, f"{model.min_replicas}-{model.max_replicas}", replicas + why


keys = typer.Typer(name="keys", no_args_is_help=True, help="Create, list and revoke API keys.")
_LIMITS = panel(
    None,
    requests_per_minute=Flag(
        Count, "N", "The most requests that it may send in a minute.", "no limit"
    ),
    max_concurrent=Flag(Count, "N", "The most requests that it may have in progress.", "no limit"),
    max_submissions=Flag(
        Count, "N", "A developer's most submissions, apart from failed and torn down ones.", "8"
    ),
    max_upload_mb=Flag(
        Count, "N", "The most MiB in a developer's uploads that are not yet deployed.", "65536"
    ),
    max_cpus=Flag(
        Count, "N", "The most CPUs that a developer's models may take of a cluster.", "64"
    ),
    max_gpus=Flag(
        Count, "N", "The most GPUs that a developer's models may take of a cluster.", "8"
    ),
    max_memory_mb=Flag(
        Count, "N", "The most MiB that a developer's models may take of a cluster.", "524288"
    ),
)


@keys.command()
@with_flags(_LIMITS)
def create(
    user: Annotated[
        str,
        typer.Argument(
            metavar="USER", help="Whose key it is. One user's keys share what they submit."
        ),
    ],
    role: Annotated[
        Literal["admin", "developer", "client"],
        typer.Option(
            help="A client may ask models, vote and give feedback. A developer may also submit "
            "and manage their own models. An admin may do anything."
        ),
    ] = "developer",
    vouches: Annotated[
        bool,
        typer.Option(
            "--vouches", help="Count each user_id that this key sends as a separate voter."
        ),
    ] = False,
    alias: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Limit a client's key to this alias. Repeatable."),
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
    **limits: int | None,
) -> None:
    """Create a key and print it. The server keeps only its hash."""
    with connect(url) as client:
        made = client.create_key(user, role, vouches=vouches, aliases=alias or (), **limits)
    if not as_json:
        note(f"{made.key_id} is {user}'s {role} key. Keep it now: it cannot be shown again.")
    answer(made, made.key, as_json)


@keys.command("list")
def list_(url: Url = None, as_json: AsJson = False) -> None:
    """List the keys, by id."""
    with connect(url) as client:
        found = client.keys()
    header = ("id", "user", "role", "a minute", "at once", "created", "revoked")
    rows = [
        (
            *(
                key.key_id,
                key.user,
                ", ".join(
                    (key.role, *["vouches"] * key.vouches, *(f"only {a}" for a in key.aliases))
                ),
            ),
            *(key.requests_per_minute, key.max_concurrent),
            *(day and day.astimezone().date() for day in (key.created, key.revoked)),
        )
        for key in found
    ]
    answer(found, tabulate(header, rows, "<<<>><<"), as_json)


@keys.command()
def revoke(
    key_id: Annotated[str, typer.Argument(metavar="KEY_ID", help="As `keys list` shows it.")],
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key. Its user's submissions stay."""
    with connect(url) as client:
        key = client.revoke_key(key_id)
    answer(key, f"{key.key_id} is revoked.", as_json)


def _day(help: str, show_default: str) -> Any:
    return typer.Option(
        formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=help, show_default=show_default
    )


def usage(
    since: Annotated[datetime | None, _day("The first day.", show_default="30 days back")] = None,
    until: Annotated[datetime | None, _day("The last day.", show_default="today, in UTC")] = None,
    user: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this user's. Another user's takes an admin's key."),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="ID", help="Only this submission's.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Count requests and tokens, by key, model and day."""
    from paddock.spec.keys import KeyUsage, usage_as_csv

    with connect(url) as client:
        first, last = (day.date() if day else None for day in (since, until))
        rows = client.usage(since=first, until=last, user=user, model=model)
    if as_csv:
        return show(usage_as_csv(rows), end="")
    header = [name.replace("_", " ") for name in KeyUsage.model_fields]
    table = tabulate(header, [list(dict(row).values()) for row in rows], "<<<<>>>>>")
    return answer(rows, table if rows else "There were no requests in those days.", as_json)
