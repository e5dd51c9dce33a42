"""The two ways to write a conversation out: a formatter, or turns for a chat template."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from paddock.spec.character import DEFAULT_BOT_NAME, Formatter
from paddock.spec.requests import Message
from paddock.text.checks import check_formatted
from paddock.text.pieces import Join, fill
from paddock.text.script import Line, Script

_OPENING = "Hello."  # for a template that insists that the user speaks first


class Layout(Protocol):
    @property
    def keeps_messages_whole(self) -> bool: ...

    @property
    def tokens_around_line(self) -> int:
        """About how many tokens `write` adds to what `write_line` gives."""

    def write(self, script: Script) -> str:
        """The whole input, up to the place where the bot's reply begins."""

    def write_line(self, script: Script, line: Line) -> str: ...


@dataclass(frozen=True)
class FormatterLayout:
    formatter: Formatter
    join: Join = "".join
    tokens_around_line = 0

    @property
    def keeps_messages_whole(self) -> bool:
        return self.formatter.truncate_by_message

    def write(self, script: Script) -> str:
        formatter, pieces = self.formatter, []
        if script.memory is not None:
            pieces += _fill(formatter.memory_template, script, memory=script.memory)
        if script.prompt is not None:
            pieces += _fill(formatter.prompt_template, script, prompt=script.prompt)
        for number, line in enumerate(script.lines):
            skipped = 0 if number else script.skipped_characters
            pieces.append(self.write_line(script, line)[skipped:])
        pieces += _fill(formatter.response_template, script)
        check_formatted(sum(map(len, pieces)))
        return self.join(pieces)

    def write_line(self, script: Script, line: Line) -> str:
        template = self.formatter.user_template if line.from_user else self.formatter.bot_template
        pieces = _fill(template, script, message=line.text)
        check_formatted(sum(map(len, pieces)))
        return self.join(pieces)

    @property
    def before_reply(self) -> str:
        """The space that the bot's messages have after the response template, if they have one."""
        is_spaced = self.formatter.bot_template.startswith(self.formatter.response_template + " ")
        return " " * is_spaced


@dataclass(frozen=True)
class ChatLayout:
    render: Callable[[tuple[Message, ...]], str]
    has_system_role: bool = True
    must_alternate: bool = False  # user, assistant, user, and so on
    tokens_around_line: int = 5
    keeps_messages_whole = True

    def write(self, script: Script) -> str:
        return self.render(self.messages(script))

    def write_line(self, script: Script, line: Line) -> str:
        return line.text

    def messages(self, script: Script) -> tuple[Message, ...]:
        is_named = script.memory is not None and script.bot_name != DEFAULT_BOT_NAME
        parts = (f"You are {script.bot_name}." if is_named else "", script.memory, script.prompt)
        system, lines = "\n\n".join(filter(None, parts)), script.lines
        if system and not self.has_system_role:
            system, lines = "", (Line(True, system), *lines)
        if not lines or (self.must_alternate and not lines[0].from_user):
            lines = (Line(True, _OPENING), *lines)
        if self.must_alternate:
            runs = groupby(lines, key=lambda line: line.from_user)
            lines = tuple(Line(who, "\n\n".join(line.text for line in run)) for who, run in runs)
        turns = [Message(role="user" if who else "assistant", content=text) for who, text in lines]
        return (Message(role="system", content=system), *turns) if system else tuple(turns)


def _fill(template: str, script: Script, **own: str) -> list[str]:
    return fill(template, bot_name=script.bot_name, user_name=script.user_name, **own)
