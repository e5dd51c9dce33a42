"""`paddock turns` and `forget`."""

import itertools
import textwrap
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from paddock.cli.console import answer, connect, tabulate
from paddock.cli.options import AsJson, Url

if TYPE_CHECKING:
    from paddock.spec.turns import Answer, StoredTurn

_TIMES = [
    "%Y-%m-%d",
    *(f"%Y-%m-%d{gap}%H:%M{s}{z}" for gap in "T " for s in ("", ":%S") for z in ("", "%z")),
]
_BRIEF_CHARACTERS = 48


def turns(
    reply_id: Annotated[
        str | None,
        typer.Argument(metavar="[REPLY_ID]", help="Show all of the turn that has this reply."),
    ] = None,
    user: Annotated[
        str | None,
        typer.Option("--user", metavar="USER", help="Only turns whose request named this user."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="Only this submission's turns. With --replay, the model to ask.",
        ),
    ] = None,
    since: Annotated[
        datetime | None,
        typer.Option(
            formats=_TIMES,
            metavar="TIME",
            help="Only from this time on, such as 2026-05-01T09:30, in UTC.",
        ),
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=_TIMES, metavar="TIME", help="Only before this time.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show the newest N.")] = 20,
    replay: Annotated[
        bool, typer.Option("--replay", help="Ask its request again, with the same seed.")
    ] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Find stored turns, show one, or replay it."""
    if replay and reply_id is None:
        raise typer.BadParameter("--replay needs a reply's id.")
    if reply_id is not None and (user or since or until or (model and not replay)):
        raise typer.BadParameter("A reply's id takes no filter. To try a --model, add --replay.")
    with connect(url) as client:
        if reply_id is None:
            every = client.turns(user=user, model=model, since=since, until=until)
            found = list(itertools.islice(every, limit))
            answer(found, _table(found), as_json)
        elif replay:
            again = client.replay(reply_id, model)
            verdict = "says exactly the same" if again.same else "answers differently"
            answer(again, "\n".join([f"{again.model} {verdict}.", *_said(again)]), as_json)
        else:
            turn = client.turn(reply_id)
            answer(turn, "\n".join(_whole(turn)), as_json)


def forget(
    user: Annotated[
        str,
        typer.Argument(
            metavar="USER", help="The person, as requests named them in `user` or `user_id`."
        ),
    ],
    key_user: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only what this user's keys sent.", show_default="all"),
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Erase all that a person said: in turns, stored responses, battles and feedback."""
    with connect(url) as client:
        erased = client.forget(user, key_user=key_user)
    answer(erased, tabulate(("Erased", ""), list(erased), "<>"), as_json)


def _table(found: "list[StoredTurn]") -> str:
    def brief(text: str) -> str:
        return " ".join(text.split())[:_BRIEF_CHARACTERS]

    if not found:
        return "No stored turn matches. A server stores them with --store-turns DAYS."
    rows = (
        (f"{t.created:%Y-%m-%d %H:%M}", t.reply_id, brief(t.user or t.key_user), brief(t.reply))
        for t in found
    )
    return tabulate(("Time (UTC)", "Reply's id", "User", "Reply"), rows)


def _whole(turn: "StoredTurn") -> Iterator[str]:
    for name in (
        "created",
        "expires",
        "model",
        "alias",
        "key_user",
        "key_id",
        "user",
        "seed",
        "metadata",
    ):
        if (value := getattr(turn, name)) not in (None, {}):
            yield f"{name}: {value}"
    if asked := turn.conversation:
        yield from (_under("Context", text) for text in (asked.memory, asked.prompt) if text)
        yield from (_under(each.sender, each.message) for each in asked.chat_history)
    else:
        yield _under("Request", str(turn.request))
    yield from _said(turn)
    for each in turn.feedback:
        notes = filter(None, (each.comment, each.edited_reply, each.replaced_by))
        yield _under(f"Thumb {'up' if each.thumbs_up else 'down'}", "\n".join(notes))


def _said(said: "Answer") -> Iterator[str]:
    yield _under("Reply" if said.is_whole else "Reply, which was stopped", said.reply)
    if said.flagged:
        yield f"\nCandidates that the guard dropped: {said.flagged}"
    for number, each in enumerate(said.candidates if said.candidates[1:] else (), start=1):
        reward = "" if each.reward is None else f", reward {each.reward:.3f}"
        yield _under(f"Candidate {number}{reward}", each.text)


def _under(heading: str, text: str) -> str:
    """Indented, so that no text can pass for a heading."""
    return f"\n{heading}\n{textwrap.indent(text, '  ')}".rstrip()
