"""Character cards, in which role-play front ends keep characters: JSON, or JSON inside a PNG."""

import base64
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import png
from pydantic import BaseModel, Field, ValidationError, model_validator

from paddock.errors import ConfigurationError, InvalidRequestError
from paddock.row_files import explain
from paddock.spec.base import parse_json
from paddock.spec.character import ChatMessage, Conversation
from paddock.user_files import decode_text, read_bytes

MAX_FILE_BYTES = 64 << 20
MAX_TEXT_CHARACTERS = 200_000
MAX_LORE_ENTRIES = 2000
MAX_LORE_KEYS = 100
MAX_PLACEHOLDERS = 5000
_SCANNED_CHARACTERS = 4000  # of the latest messages, for the keys of a lorebook
_PNG_KEYWORDS = (b"ccv3", b"chara")  # the first is preferred
_PLACEHOLDER = re.compile(r"\{\{(char|user|original|//[^{}]*)\}\}|<(bot|char|user)>", re.IGNORECASE)

_Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]
_Keys = Annotated[list[_Text], Field(max_length=MAX_LORE_KEYS, fail_fast=True)]


class _CardPart(BaseModel):
    """Cards hold much that only a front end uses, and editors write null for what is empty."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )


class LoreEntry(_CardPart):
    content: _Text = ""
    keys: _Keys = []
    secondary_keys: _Keys = []
    selective: bool = False  # it also needs one of the secondary keys
    constant: bool = False
    enabled: bool = True
    case_sensitive: bool = False
    insertion_order: float = 0

    def is_called_for(self, text: str, folded: str) -> bool:
        def has(keys: Sequence[str]) -> bool:
            wanted = filter(None, map(str.strip, keys))
            return any(k in text if self.case_sensitive else k.casefold() in folded for k in wanted)

        needs_second = self.selective and bool(self.secondary_keys)
        is_named = has(self.keys) and (not needs_second or has(self.secondary_keys))
        return self.enabled and (self.constant or is_named)


class Lorebook(_CardPart):
    entries: list[LoreEntry] = Field(default=[], max_length=MAX_LORE_ENTRIES, fail_fast=True)
    scan_depth: int = Field(default=2, ge=0)  # messages


class CharacterCard(_CardPart):
    """Of any of the three versions. In a request it may also be its PNG file, in base64."""

    name: str = Field(min_length=1, max_length=256)
    nickname: str = Field(default="", max_length=256)
    description: _Text = ""
    personality: _Text = ""
    scenario: _Text = ""
    first_mes: _Text = ""
    mes_example: _Text = ""
    system_prompt: _Text = ""
    post_history_instructions: _Text = ""
    character_book: Lorebook = Lorebook()

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = _from_png(base64.b64decode(given.removeprefix("data:image/png;base64,")))
        is_wrapped = isinstance(given, dict) and isinstance(given.get("data"), dict)
        return given["data"] if is_wrapped else given

    def play(self, asked: Conversation) -> Conversation:
        """The conversation with this character, who greets first unless the bot has done so."""
        name, history = self.nickname or self.name, asked.chat_history
        name = asked.bot_name if "bot_name" in asked.model_fields_set else name

        def filled(*texts: str) -> str:
            def fill(match: re.Match[str]) -> str:
                word = (match[1] or match[2]).lower()
                return {"char": name, "bot": name, "user": asked.user_name}.get(word, "")

            joined = "\n\n".join(filter(None, map(str.strip, texts))).replace("\r\n", "\n")
            if len(_PLACEHOLDER.findall(joined)) > MAX_PLACEHOLDERS:
                raise InvalidRequestError(
                    f"The card has more than {MAX_PLACEHOLDERS:,} placeholders. Shorten it.",
                    param="card",
                )
            return _PLACEHOLDER.sub(fill, joined).strip()

        spoken, bot = [each.model_dump() for each in history], asked.bot_sender
        for each, message in zip(spoken, history, strict=True):
            each["sender"] = "user" if asked.is_user(message) else bot
        if (greeting := filled(self.first_mes)) and (not history or asked.is_user(history[0])):
            spoken.insert(0, {"sender": bot, "message": greeting})
        personality = self.personality and "{{char}}'s personality: " + self.personality
        scenario = self.scenario and f"Scenario: {self.scenario}"
        examples = re.split("<START>", self.mes_example, flags=re.IGNORECASE)
        fields = {
            "memory": filled(self.system_prompt, self.description, personality, asked.memory),
            "prompt": filled(
                scenario,
                *examples,
                *self._lore(history),
                self.post_history_instructions,
                asked.prompt,
            ),
        }
        try:
            names = {"bot_name": name, "user_name": asked.user_name}
            return Conversation.model_validate(fields | names | {"chat_history": spoken})
        except ValidationError as error:
            raise InvalidRequestError(explain(error), param="card") from None

    def _lore(self, history: Sequence[ChatMessage]) -> Iterator[str]:
        book = self.character_book
        latest = history[max(len(history) - book.scan_depth, 0) :]
        text = "\n".join(each.message for each in latest)[-_SCANNED_CHARACTERS:]
        entries, folded = sorted(book.entries, key=lambda e: e.insertion_order), text.casefold()
        return (each.content for each in entries if each.is_called_for(text, folded))


def read_card(path: Path) -> CharacterCard:
    data = read_bytes(path, what="character card", max_bytes=MAX_FILE_BYTES)
    try:
        if data.startswith(png.signature):
            return CharacterCard.model_validate(_from_png(data))
        text = decode_text(data, what=f"character card {path}", max_bytes=MAX_FILE_BYTES)
        return CharacterCard.model_validate(parse_json(text))
    except ValueError as error:
        cause = explain(error) if isinstance(error, ValidationError) else f"{error}."
        raise ConfigurationError(
            f"{path} is not a character card: {cause} Export it again, as JSON or PNG."
        ) from None


def _from_png(data: bytes) -> Any:
    try:
        chunks = (
            body.partition(b"\0")
            for kind, body in png.Reader(bytes=data).chunks()
            if kind == b"tEXt"
        )
        texts = {keyword.lower(): text for keyword, _, text in chunks}
    except (png.Error, EOFError) as error:
        raise ValueError("The picture is not a whole PNG file") from error
    if not (found := [texts[keyword] for keyword in _PNG_KEYWORDS if keyword in texts]):
        raise ValueError("The picture has no character in it. Chat apps and editors strip that out")
    return parse_json(base64.b64decode(found[0]))
