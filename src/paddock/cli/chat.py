"""`paddock chat`."""

import contextlib
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paddock.cli.remote import Model, Url, connect, read_piped_text, show
from paddock.errors import ContextLengthError, InvalidRequestError, PaddockError

if TYPE_CHECKING:
    from paddock.client import Client

_HELP = "/clear starts again, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


def chat(
    message: Annotated[
        str | None,
        typer.Argument(help="Answer this, followed by any piped text, and exit."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest.")] = 0.7,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes replies repeat.")] = None,
    model: Model = None,
    url: Url = None,
) -> None:
    """Chat with a running server, or answer one message or piped text."""
    if message is not None or not sys.stdin.isatty():
        message = "\n\n".join(filter(None, (message, read_piped_text())))
    if message is not None and not message.strip():
        raise InvalidRequestError("There is no message. Give one as an argument, or pipe it in.")
    parameters = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    with connect(url) as client:
        conversation = _Conversation(client, system, parameters | {"seed": seed})
        if message is None:
            _converse(conversation, client.model(model).root)
        else:
            conversation.answer(message)


@dataclass
class _Conversation:
    client: "Client"
    system: str | None
    parameters: dict[str, Any]
    history: list[dict[str, str]] = field(default_factory=list)

    def answer(self, message: str) -> None:
        """Prints the reply as it comes. What was printed is remembered, even if it is cut short."""
        opening = [{"role": "system", "content": self.system}] if self.system else []
        asked = {"role": "user", "content": message}
        pieces = self.client.chat([*opening, *self.history, asked], **self.parameters)
        reply = ""
        try:
            for piece in pieces:
                reply += piece
                show(piece, end="")
        finally:
            pieces.close()
            if reply:
                show("")
                self.history += [asked, {"role": "assistant", "content": reply}]


def _converse(conversation: _Conversation, model: str) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)

    show(f"Chatting with {model}. {_HELP}", err=True)
    while (message := _prompt()) not in (None, "/exit", "/quit", "/bye"):
        if message == "/clear":
            conversation.history.clear()
        elif message in ("/help", "/?"):
            show(_HELP, err=True)
        elif message:
            _take_turn(conversation, message)


def _prompt() -> str | None:
    try:
        return input(">>> ").strip()
    except (EOFError, KeyboardInterrupt):
        show("")
        return None


def _take_turn(conversation: _Conversation, message: str) -> None:
    try:
        conversation.answer(message)
    except KeyboardInterrupt:
        show("(stopped)", err=True)
    except ContextLengthError as error:
        show(f"{error} Type /clear to start again.", err=True)
    except PaddockError as error:
        show(str(error), err=True)
