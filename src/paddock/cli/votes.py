"""`paddock battle`, `export` and `rate`: casting votes, writing them out, and rating them."""

import io
import json
import os
import random
import secrets
import stat
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import typer

from paddock.cli.arena import Arena, ByJudge, PanelId, describe_length_effect, rating_cells
from paddock.cli.console import answer, connect, note, show, tabulate
from paddock.cli.options import AsJson, Url
from paddock.errors import ConfigurationError

if TYPE_CHECKING:
    from paddock.client import Client
    from paddock.spec.arena import Winner
    from paddock.spec.character import Conversation

_WINNERS: dict[str, "Winner | None"] = {"a": "left", "b": "right", "t": "tie", "s": None}
_SHOWN_MESSAGES = 6


def battle(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL MODEL]",
            help="The two models that play.",
            show_default="any in the arena",
        ),
    ] = None,
    conversations: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="JSON Lines, CSV, xlsx or text, played in a random order.",
            show_default="the messages that you type",
        ),
    ] = None,
    arena: Arena = None,
    url: Url = None,
) -> None:
    """Vote on pairs of unnamed replies. The votes count on people's leaderboard."""
    from paddock.character.conversation_files import read_conversations

    if models and len(models) != 2:
        raise typer.BadParameter("Name two models, or none.")
    pair = (models[0], models[1]) if models else None
    own = read_conversations(conversations, note) if conversations else None
    votes = 0
    with connect(url) as client, suppress(EOFError, KeyboardInterrupt):
        note("Ctrl-D leaves.")
        for conversation in _shown(own) if own else _typed():
            votes += _play(client, conversation, arena, pair)
    note(f"\nYou cast {votes} vote{'s' * (votes != 1)}. See: paddock leaderboard")


def _typed() -> Iterator[str]:
    while True:
        if message := input("\n>>> ").strip():
            yield message


def _shown(conversations: "list[Conversation]") -> "Iterator[Conversation]":
    for each in random.sample(conversations, len(conversations)):
        show("")
        for text in filter(None, (each.memory, each.prompt)):
            show(f"({text})")
        for said in each.chat_history[-_SHOWN_MESSAGES:]:
            show(f"{each.user_name if each.is_user(said) else each.bot_name}: {said.message}")
        yield each


def _play(
    client: "Client",
    conversation: "str | Conversation",
    arena: str | None,
    pair: tuple[str, str] | None,
) -> bool:
    """Whether a vote was cast."""
    played = client.battle(conversation, arena=arena, pair=pair)
    if played.input_was_cut:
        note("The conversation was too long for a model, which read only part of it.")
    for letter, reply in (("A", played.left), ("B", played.right)):
        # Indented, so that no reply can pass for the other's heading.
        show(f"\nReply {letter}\n{textwrap.indent(reply or '(empty)', '  ')}")
    while (key := input("\nBetter: a, b, t(ie) or s(kip)? ").strip().lower()[:1]) not in _WINNERS:
        pass
    if (winner := _WINNERS[key]) is None:
        return False
    result = client.vote(played.battle_id, winner)
    show(f"A was {result.left_model}, and B was {result.right_model}.")
    return True


def export(
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="Where to write.", show_default="standard output"
        ),
    ] = None,
    form: Annotated[
        Literal["csv", "pairs", "conversations", "kto", "jsonl"] | None,
        typer.Option(
            "--format",
            help="csv has every battle. The others are TRL's forms, from stored turns too: chosen "
            "and rejected pairs (or jsonl), whole conversations, and single labels.",
            show_default="pairs for a .jsonl file, or else csv",
        ),
    ] = None,
    arena: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this arena's battles.", show_default="all"),
    ] = None,
    by_judge: ByJudge = False,
    panel: PanelId = None,
    url: Url = None,
) -> None:
    """Write battles and stored turns, for training or for a spreadsheet."""
    from paddock.arena.export import write_csv
    from paddock.turns.export import TrainingData

    form = form or ("pairs" if out and out.suffix.lower() in (".jsonl", ".json") else "csv")
    with connect(url) as client, _output(out) as file:
        battles = client.battles(arena, source="judge" if by_judge else "people", panel=panel)
        if form == "csv":
            count, what = write_csv(battles, file), "battles"
        else:
            data = TrainingData(battles, () if arena or by_judge or panel else client.turns())
            rows, what = {
                "conversations": (data.conversation_rows, "conversations"),
                "kto": (data.label_rows, "labels"),
            }.get(form, (data.pair_rows, "pairs"))
            count = sum(file.write(json.dumps(row) + "\n") > 0 for row in rows())
    note(f"Wrote {count:,} {'model-labelled ' * bool(by_judge or panel)}{what}.")


@contextmanager
def _output(path: Path | None) -> Iterator[TextIO]:
    """A file appears whole or not at all, so a failure leaves an earlier export as it was."""
    if path is None:
        yield _StandardOutput()
        return
    # The mark is how a spreadsheet knows that a CSV file is UTF-8.
    encoding = "utf-8-sig" if path.suffix.lower() == ".csv" else "utf-8"
    try:
        with _replacing(path) as target, target.open("w", encoding=encoding, newline="") as file:
            yield file
    except OSError as error:
        raise ConfigurationError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Where to write. A link stays a link, and a pipe or a device is written to as it is."""
    if path.exists() and not path.is_file():
        yield path
        return
    path = Path(os.path.realpath(path))
    unfinished = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        if path.exists():  # it holds people's words, so a private file must stay private
            unfinished.touch(0o600)
            unfinished.chmod(stat.S_IMODE(path.stat().st_mode))
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


class _StandardOutput(io.StringIO):
    """A terminal would obey the escapes in a reply. A pipe gets every character, in UTF-8."""

    def write(self, text: str) -> int:
        if sys.stdout.isatty():
            show(text, end="")
        else:
            sys.stdout.buffer.write(text.encode())
        return len(text)


def rate(
    votes: Annotated[
        Path,
        typer.Argument(help="CSV, xlsx or JSON Lines, with left,right,winner or winner,loser."),
    ],
    prior: Annotated[
        bool,
        typer.Option(help="Pull ratings slightly together, so that an unbeaten model's is finite."),
    ] = True,
    control_length: Annotated[
        bool,
        typer.Option(
            "--control-length", help="Allow for reply length, from left_length and right_length."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Rate models from a file of votes, as the leaderboard does."""
    from paddock.arena.ratings import fit
    from paddock.arena.vote_file import read_votes

    read = read_votes(votes, with_lengths=control_length, say=note)
    fitted = fit(read, prior=prior, control_length=control_length)
    ratings = sorted(fitted.ratings, key=lambda each: (-round(each.rating, 6), each.model))
    rows = [
        (
            each.model,
            *rating_cells(each.rating, each.ci_low, each.ci_high),
            f"{each.num_battles:,}",
            each.provisional or "",
        )
        for each in ratings
    ]
    text = tabulate(("Model", "Rating", "95% interval", "Battles", ""), rows, "<>>><")
    if fitted.length_effect is not None:
        text += "\n" + describe_length_effect(fitted.length_effect)
    answer(ratings, text, as_json)
