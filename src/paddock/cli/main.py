"""The `paddock` command. Commands import what they need when they run, so help is instant."""

import sys
from typing import Annotated

import typer

from paddock.cli.chat import chat
from paddock.cli.decide import decide
from paddock.cli.doctor import doctor
from paddock.cli.quantize import quantize
from paddock.cli.run import run
from paddock.errors import PaddockError

app = typer.Typer(
    name="paddock",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a traceback's local variables could hold keys
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, chat, decide, quantize, doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from paddock.cli.doctor import installed_version

        print(f"paddock {installed_version()}")
        raise typer.Exit


@app.callback()
def _paddock(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Quantize and serve chat models on your own machine."""


def main() -> None:
    try:
        app(prog_name="paddock")
    except PaddockError as error:
        from paddock.telemetry import printable

        print(f"Error: {printable(error.message)}", file=sys.stderr)
        sys.exit(1)
