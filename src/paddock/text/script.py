"""A conversation as the plain strings that are laid out and cut."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from paddock.spec.character import Conversation


class Line(NamedTuple):
    from_user: bool
    text: str


@dataclass(frozen=True)
class Script:
    """A memory or a prompt of None has been dropped, and its template with it."""

    bot_name: str
    user_name: str
    memory: str | None
    prompt: str | None
    lines: tuple[Line, ...]
    skipped_characters: int = 0  # cut from the start of the first line, once it is written out

    @classmethod
    def of(cls, conversation: Conversation, quote: Callable[[str], str] = str) -> Self:
        """`quote` is applied to all that the caller wrote, so that it stays text."""
        return cls(
            bot_name=quote(conversation.bot_name),
            user_name=quote(conversation.user_name),
            memory=quote(conversation.memory),
            prompt=quote(conversation.prompt),
            lines=tuple(
                Line(conversation.is_user(message), quote(message.message))
                for message in conversation.chat_history
            ),
        )
