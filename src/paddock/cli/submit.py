"""`paddock submit`, `resubmit` and `blend`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paddock.cli.fields import FIELD_FLAGS, fields_from
from paddock.cli.model_flags import OVERRIDE_FLAGS, models_of
from paddock.cli.options import with_flags
from paddock.cli.remote import INTERRUPTED, AsJson, Id, Url, connect, show, show_json
from paddock.errors import InvalidRequestError, StageError

if TYPE_CHECKING:
    from paddock.client import Client

Wait = Annotated[bool, typer.Option(help="Follow the pipeline, and fail if it does.")]


@with_flags(FIELD_FLAGS | OVERRIDE_FLAGS)
def submit(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, a model file, or a folder to upload.")
    ],
    on_server: Annotated[
        bool, typer.Option("--on-server", help="MODEL is a path on the server. Admins only.")
    ] = False,
    wait: Wait = True,
    url: Url = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Submit a model to a running server, and follow it until it is deployed."""
    from paddock.cli.narration import StageNarrator

    overrides = {name: flags[name] for name in OVERRIDE_FLAGS}
    submissions, ids = models_of(model, overrides, fields_from(flags)), []
    with connect(url) as client:
        for each in submissions:
            repo, fields = each.model_repo, each.dump_with_secrets()
            source = repo if on_server or each.remote else _hub_id_or_folder(repo)
            with StageNarrator(stderr=True) as narrator:
                ids.append(client.submit(source, progress=narrator.progress, **fields))
        for id in ids:
            report(client, id, wait=wait, as_json=as_json)


@with_flags(FIELD_FLAGS)
def resubmit(
    id: Id, wait: Wait = True, url: Url = None, as_json: AsJson = False, **flags: Any
) -> None:
    """Submit a model again with some fields changed. It keeps its weights."""
    with connect(url) as client:
        report(client, client.resubmit(id, **fields_from(flags)), wait=wait, as_json=as_json)


def blend(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="Two or more deployed models.")],
    name: Annotated[str | None, typer.Option(help="What the leaderboard calls it.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Submit a blend, which answers each turn from one of its members at random."""
    with connect(url) as client:
        report(client, client.submit_blend(ids, model_name=name), wait=False, as_json=as_json)


def report(client: "Client", id: str, *, wait: bool, as_json: bool) -> None:
    """Progress goes to standard error, so that standard output is the id or the record alone."""
    from paddock.cli.narration import StageNarrator

    if not as_json:
        show(id)
    try:
        with StageNarrator(stderr=True) as narrator:
            for record in client.follow(id) if wait else ():
                narrator.watch(record)
    except KeyboardInterrupt:
        show(f"\nThe server goes on with it. To stop it: paddock teardown {id}", err=True)
        raise typer.Exit(INTERRUPTED) from None
    record = client.submission(id)
    if as_json:
        show_json(record)
    if wait and record.status != "deployed":
        raise StageError(f"{id} is {record.status}. {record.status_reason}")
    if record.status == "deployed":
        show(f"Try it: paddock chat --model {id}", err=True)
        if later := [each.name for each in record.stages if each.status in ("waiting", "running")]:
            show(
                f"Still to come: {', '.join(later)}. `paddock show {id}` says how that goes, and "
                f"`paddock evaluate {id} --stop` drops it.",
                err=True,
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
