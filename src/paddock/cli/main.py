"""The `paddock` command. Commands import what they need when they run, so help is instant."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from paddock import environment, installation
from paddock.cli.admin import cluster, doctor, keys, usage
from paddock.cli.aliases import alias, promote, rollback, unalias
from paddock.cli.arena import evaluate, leaderboard
from paddock.cli.chat import chat
from paddock.cli.compare import compare
from paddock.cli.console import note
from paddock.cli.decide import decide
from paddock.cli.offline import check, manifest, quantize
from paddock.cli.run import run, serve
from paddock.cli.storage import backup, disk, restore
from paddock.cli.submissions import (
    blend,
    deactivate,
    list_,
    logs,
    pin,
    redeploy,
    resubmit,
    show_,
    submit,
    teardown,
    unpin,
)
from paddock.cli.training import judge, train
from paddock.cli.turns import forget, turns
from paddock.cli.votes import battle, export, rate
from paddock.errors import PaddockError

app = typer.Typer(
    name="paddock",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a traceback's local variables could hold keys
    context_settings={"help_option_names": ["-h", "--help"]},
)
_GROUPS: dict[str, Sequence[Callable[..., None]]] = {
    "Run a server": (run, serve, cluster, usage, disk, backup, restore),
    "Ask a model": (chat, decide),
    "Submissions": (submit, resubmit, blend, list_, show_, logs),
    "Lifecycle": (deactivate, redeploy, teardown, pin, unpin),
    "Aliases": (promote, rollback, alias, unalias),
    "Arena": (leaderboard, battle, evaluate, export),
    "Turns": (turns, forget),
    "Without a server": (compare, rate, quantize, check, manifest, doctor),
}
for panel, commands in _GROUPS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)
app.add_typer(keys, rich_help_panel="Run a server")
app.add_typer(train, rich_help_panel="Without a server")
app.add_typer(judge, rich_help_panel="Without a server")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"paddock {installation.version()}")
        raise typer.Exit


@app.callback()
def _paddock(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Quantize, serve and rank chat models on your own machines."""


def main() -> None:
    environment.collect_garbage_rarely()
    try:
        try:
            app(prog_name="paddock")
        except ImportError:
            installation.require_kernels()  # the likely cause, which has a remedy
            raise
    except PaddockError as error:
        note(f"Error: {error.message}")
        sys.exit(1)
