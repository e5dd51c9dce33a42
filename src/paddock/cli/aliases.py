"""The commands that move an alias, and show it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from paddock.cli.console import answer, connect, show, tabulate
from paddock.cli.options import AsJson, Id, Url

if TYPE_CHECKING:
    from paddock.spec.aliases import AliasRecord, CanaryReport

Alias = Annotated[str, typer.Argument(metavar="ALIAS", help="A name that requests may use.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the alias's history.")]


def promote(
    alias: Alias,
    id: Id,
    share: Annotated[
        float,
        typer.Option(
            metavar="PERCENT",
            help="The share of users who get it. Below 100, it is tried as a canary.",
        ),
    ] = 100,
    reason: Reason = "",
    force: Annotated[
        bool, typer.Option("--force", help="Promote it even if it is flagged as broken.")
    ] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Load a submission, and then point an alias at it. No request fails."""
    with connect(url) as client:
        record = client.promote(alias, id, share=share, reason=reason, force=force)
    outcome = f"now answers as {alias}."
    if share < 100:
        outcome = (
            f"now answers {share:g}% of the users of {alias}. "
            f"`paddock alias {alias}` compares the sides."
        )
    answer(record, f"{record.submission_id} {outcome}", as_json)


def rollback(alias: Alias, reason: Reason = "", url: Url = None, as_json: AsJson = False) -> None:
    """End an alias's canary, or else return it to its previous model."""
    with connect(url) as client:
        record = client.rollback(alias, reason=reason)
    answer(record, record.history[0].summary, as_json)


def alias(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[ALIAS]", help="The alias to show. Without it, all are listed."),
    ] = None,
    add_owner: Annotated[
        list[str] | None,
        typer.Option(metavar="USER", help="Let this user change the alias too. Repeatable."),
    ] = None,
    remove_owner: Annotated[
        list[str] | None,
        typer.Option(metavar="USER", help="Stop this user from changing it. Repeatable."),
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show an alias's history and canary, or change its owners."""
    with connect(url) as client:
        if name is None:
            if add_owner or remove_owner:
                raise typer.BadParameter("Name the alias whose owners should change.")
            found = client.aliases()
            rows = [
                (
                    a.alias,
                    a.submission_id,
                    a.canary and f"{a.canary.candidate.submission_id}, {a.canary.share:g}%",
                    ", ".join(a.owners),
                )
                for a in found
            ]
            return answer(found, tabulate(("alias", "model", "canary", "owners"), rows), as_json)
        record = client.alias(name)
        if add_owner or remove_owner:
            owners = (*record.owners, *(add_owner or ()))
            record = client.set_alias_owners(
                name, [u for u in owners if u not in (remove_owner or ())]
            )
    return answer(record, "\n\n".join(_sections(record)), as_json)


def unalias(alias: Alias, url: Url = None) -> None:
    """Remove an alias."""
    with connect(url) as client:
        client.remove_alias(alias)
    show(f"The alias {alias} is gone.")


def _sections(record: "AliasRecord") -> Iterator[str]:
    owners = ", ".join(record.owners)
    yield f"{record.alias} leads to {record.submission_id}. It belongs to {owners}."
    if record.canary:
        yield from _canary(record.canary)
    rows = [
        (
            f"{each.timestamp.astimezone():%Y-%m-%d %H:%M}",
            each.user or "(Paddock)",
            " ".join(f"{each.summary} {each.reason}".split()),
        )
        for each in record.history
    ]
    yield tabulate(("when", "who", "what and why"), rows)


def _canary(canary: "CanaryReport") -> Iterator[str]:
    rows = [
        (
            *(side.submission_id, f"{share:g}%", side.requests, side.errors),
            *(each and f"{each:.2f}" for each in (side.latency_p50, side.latency_p90)),
            *(side.thumbs_up, side.thumbs_down),
        )
        for side, share in ((canary.baseline, 100 - canary.share), (canary.candidate, canary.share))
    ]
    header = ("side", "users", "requests", "errors", "p50 s", "p90 s", "up", "down")
    yield tabulate(header, rows, "<>>>>>>>")
    evidence = ", ".join(f"{name} {amount:.1f}" for name, amount in canary.evidence.items())
    yield f"Evidence of harm: {evidence}. It is rolled back at {canary.evidence_needed:g}."
