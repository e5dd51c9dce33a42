"""What the commands that talk to a running server share."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from paddock.client import Client

INTERRUPTED = 130  # the exit status after Ctrl-C
MAX_INPUT_BYTES = 4 * 1024 * 1024

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        envvar="PADDOCK_URL",
        show_default="http://127.0.0.1:8000",
        help="The server's address. Its key, if it has one, goes in PADDOCK_API_KEY.",
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        show_default="the server's default",
        help="An id, alias or repo.",
    ),
]
Id = Annotated[str, typer.Argument(metavar="ID", help="A submission's id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def connect(url: str | None) -> "Client":
    from paddock.client import Client

    return Client(url)


def read_piped_text() -> str:
    """Empty when standard input is a terminal."""
    from paddock.user_files import decode_text

    if sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    return decode_text(data, what="piped input", max_bytes=MAX_INPUT_BYTES).strip()


def show(text: str, *, end: str = "\n", err: bool = False) -> None:
    """Prints text from a model or a file with no markup read and no escape obeyed."""
    from paddock.telemetry import printable

    stream = sys.stderr if err else sys.stdout
    encoded = (printable(text) + end).encode(stream.encoding, "replace")
    stream.write(encoded.decode(stream.encoding))
    stream.flush()


def show_json(data: object) -> None:
    from pydantic_core import to_json

    print(to_json(data, indent=2, ensure_ascii=True).decode())
