"""`paddock chat`."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from paddock.cli.console import connect, note, read_piped_text, show
from paddock.cli.options import Model, Url, given
from paddock.errors import ContextLengthError, InvalidRequestError, PaddockError

if TYPE_CHECKING:
    from paddock.client import Client

_HELP = "/clear starts again, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."
_PLAIN_TEMPERATURE = 0.7

_History = list[tuple[str, str]]  # "user" or "assistant", and what was said
# Gives the reply's text to its second argument as it comes, and returns notes for the user.
_Ask = Callable[[_History, Callable[[str], None]], list[str]]


def _character(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Character chat")


def _plain(help: str, *names: str, **limits: Any) -> Any:
    panel = "Plain chat (each of these implies --plain)"
    return typer.Option(*names, help=help, rich_help_panel=panel, **limits)


def chat(
    message: Annotated[
        str | None,
        typer.Argument(help="Answer this, followed by any piped text, and exit."),
    ] = None,
    card: Annotated[Path | None, _character("A character card, as JSON or PNG.")] = None,
    bot_name: Annotated[str | None, _character("The character's name.")] = None,
    user_name: Annotated[str | None, _character("Your name.")] = None,
    memory: Annotated[str | None, _character("Who the character is.")] = None,
    prompt: Annotated[str | None, _character("The scene, or example dialogue.")] = None,
    plain: Annotated[
        bool, _plain("Use the chat template and the whole context, with one candidate.", "--plain")
    ] = False,
    system: Annotated[str | None, _plain("A system message.")] = None,
    temperature: Annotated[
        float | None, _plain("0 always takes the likeliest.", min=0, show_default="0.7")
    ] = None,
    max_tokens: Annotated[int | None, _plain("The longest reply.", min=1)] = None,
    reasoning_effort: Annotated[
        Literal["none", "minimal", "low", "medium", "high"] | None,
        _plain("How much a thinking model thinks first. Thoughts go to standard error."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes replies repeat.")] = None,
    model: Model = None,
    url: Url = None,
) -> None:
    """Chat with a submission under its own recipe, or answer one message or piped text."""
    character = given(bot_name=bot_name, user_name=user_name, memory=memory, prompt=prompt)
    sampling = given(
        temperature=temperature, max_tokens=max_tokens, reasoning_effort=reasoning_effort
    )
    plain = plain or system is not None or bool(sampling)
    if plain and (character or card):
        raise InvalidRequestError(
            "A character is played under the submission's own parameters, so --card, --bot-name, "
            "--user-name, --memory and --prompt do not go with --plain, --system, --temperature, "
            "--max-tokens or --reasoning-effort. Use one group or the other."
        )
    greeting = ""
    if card:
        from paddock.character.cards import read_card
        from paddock.spec.character import Conversation

        opening = (played := read_card(card)).play(Conversation(**character))
        greeting = "".join(each.message for each in opening.chat_history)
        character["card"] = played.model_dump(exclude_defaults=True)
    if message is not None or not sys.stdin.isatty():
        message = "\n\n".join(filter(None, (message, read_piped_text())))
    if message is not None and not message.strip():
        raise InvalidRequestError("There is no message. Give one as an argument, or pipe it in.")
    with connect(url) as client:
        options: dict[str, Any] = {"model": model, "seed": seed}
        if plain:
            options |= {"temperature": _PLAIN_TEMPERATURE} | sampling
            conversation = _Conversation(partial(_ask_plainly, client, system, options))
        else:
            conversation = _Conversation(partial(_ask_character, client, character, options))
        if message is None:
            _converse(conversation, client.model(model).root, greeting)
        else:
            conversation.answer(message)


def _ask_plainly(
    client: "Client",
    system: str | None,
    options: dict[str, Any],
    history: _History,
    on_text: Callable[[str], None],
) -> list[str]:
    turns = [("system", system), *history] if system else history
    messages = [{"role": role, "content": text} for role, text in turns]
    thought = _ThoughtDisplay()
    try:
        with contextlib.closing(client.chat(messages, on_thought=thought.add, **options)) as pieces:
            for piece in pieces:
                thought.end()
                on_text(piece)
        if not thought.is_open:
            return []
        return [
            "The reply ended before an answer. Raise --max-tokens, or lower --reasoning-effort."
        ]
    finally:
        thought.end()


class _ThoughtDisplay:
    """On standard error, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self.is_open = False

    def add(self, piece: str) -> None:
        if not self.is_open:
            note("(thinking)")
        self.is_open = True
        show(piece, end="", err=True)

    def end(self) -> None:
        if self.is_open:
            note("\n(end of thinking)")
        self.is_open = False


def _ask_character(
    client: "Client",
    character: dict[str, Any],
    options: dict[str, Any],
    history: _History,
    on_text: Callable[[str], None],
) -> list[str]:
    messages = [{"sender": role, "message": text} for role, text in history]
    reply = client.character_chat(
        character | {"chat_history": messages}, on_text=on_text, **options
    )
    notes = []
    if reply.dropped.is_any:
        notes.append("Input past max_input_tokens was left out. --plain sends it all.")
    if reply.finish_reason == "length":
        notes.append("The reply reached max_output_tokens. --plain gives longer ones.")
    if reply.reasoning_tokens:
        notes.append("The model spent some of its tokens on thoughts. --plain shows them.")
    if not reply.model_output:
        notes.append("The model gave an empty reply.")
    return notes


@dataclass
class _Conversation:
    ask: _Ask
    history: _History = field(default_factory=list)
    noted: set[str] = field(default_factory=set)

    def answer(self, message: str) -> None:
        """Prints the reply as it comes. What was printed is remembered, even if it is cut short."""
        pieces: list[str] = []

        def on_text(piece: str) -> None:
            pieces.append(piece)
            show(piece, end="")

        try:
            notes = self.ask([*self.history, ("user", message)], on_text)
        finally:
            if reply := "".join(pieces):
                show("")
                self.history += [("user", message), ("assistant", reply)]
        for each in notes:
            if each not in self.noted:
                self.noted.add(each)
                note(f"({each})")


def _converse(conversation: _Conversation, model: str, greeting: str) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)

    note(f"Chatting with {model}. {_HELP}")
    if greeting:
        show(greeting)
    while (message := _prompt()) not in (None, "/exit", "/quit", "/bye"):
        if message == "/clear":
            conversation.history.clear()
        elif message in ("/help", "/?"):
            note(_HELP)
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
        note("(stopped)")
    except ContextLengthError as error:
        note(f"{error} Type /clear to start again.")
    except PaddockError as error:
        note(str(error))
