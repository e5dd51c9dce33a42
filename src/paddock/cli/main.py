"""The `paddock` command. Commands import what they need when they run, so help is instant."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from paddock import installation
from paddock.cli import keys, lifecycle, submissions
from paddock.cli.arena import evaluate, leaderboard
from paddock.cli.battle import battle
from paddock.cli.chat import chat
from paddock.cli.check import check
from paddock.cli.cluster import cluster
from paddock.cli.compare import compare
from paddock.cli.decide import decide
from paddock.cli.doctor import doctor
from paddock.cli.export import export
from paddock.cli.manifest import manifest
from paddock.cli.quantize import quantize
from paddock.cli.rate import rate
from paddock.cli.run import run, serve
from paddock.cli.storage import backup, disk, restore
from paddock.cli.submit import blend, resubmit, submit
from paddock.errors import PaddockError

app = typer.Typer(
    name="paddock",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a traceback's local variables could hold keys
    context_settings={"help_option_names": ["-h", "--help"]},
)
_GROUPS: dict[str, Sequence[Callable[..., None]]] = {
    "Run a server": (run, serve, cluster, disk, backup, restore),
    "Ask a model": (chat, decide),
    "Submissions": (submit, resubmit, blend, *submissions.COMMANDS),
    "Lifecycle": lifecycle.COMMANDS,
    "Arena": (leaderboard, battle, evaluate, export),
    "Without a server": (compare, rate, quantize, check, manifest, doctor),
}
for panel, commands in _GROUPS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)
app.add_typer(keys.app, rich_help_panel="Run a server")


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
    try:
        _run()
    except PaddockError as error:
        from paddock.telemetry import printable

        print(f"Error: {printable(error.message)}", file=sys.stderr)
        sys.exit(1)


def _run() -> None:
    try:
        app(prog_name="paddock")
    except ImportError:
        installation.require_kernels()  # the likely cause, which has a remedy
        raise
