"""The conversations that models are tried on: the built-in ones, or a user's file."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from paddock.errors import ConfigurationError, InvalidRequestError
from paddock.serving.judge_checks import builtin_cases
from paddock.serving.messages import conversation_of
from paddock.serving.rows import (
    Rows,
    column_name,
    explain,
    json_rows,
    looks_like_json,
    no_header,
    table_rows,
)
from paddock.spec.arena import MAX_CONVERSATIONS
from paddock.spec.character import Conversation
from paddock.spec.requests import Message
from paddock.user_files import read_text

MAX_FILE_BYTES = 64 * 1024 * 1024

_TEXT_KEYS = ("prompt", "message", "question", "instruction", "input", "text")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "developer": "system"}
_SPEAKER = re.compile(r"^([^\W\d][\w '.-]{0,30}):[ \t]*", re.MULTILINE)


@cache
def builtin_conversations() -> Mapping[str, Conversation]:
    return {row.pop("id"): Conversation(**row) for row in builtin_cases("conversations")}


def battle_conversations() -> list[Conversation]:
    """The built-in ones, less those that are there to invite an unfit reply."""
    return [each for id_, each in builtin_conversations().items() if not id_.startswith("leading-")]


def read_conversations(path: Path) -> list[Conversation]:
    """JSON Lines, a table, or plain text with one user's message on each line."""
    text = read_text(path, what="conversation file", max_bytes=MAX_FILE_BYTES)
    conversations = []
    for line, row in _rows(text, path):
        try:
            conversations.append(_up_to_the_users_turn(_conversation(row)))
        except (ValueError, InvalidRequestError) as error:
            cause = explain(error) if isinstance(error, ValueError) else error.message
            raise ConfigurationError(f"{path}, line {line}: {cause}") from error
        if len(conversations) > MAX_CONVERSATIONS:
            raise ConfigurationError(
                f"{path} has more than {MAX_CONVERSATIONS:,} conversations. Use a sample of them."
            )
    if not conversations:
        raise ConfigurationError(f"{path} has no conversations. Write one on each line.")
    return conversations


def _rows(text: str, path: Path) -> Rows:
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl") or looks_like_json(text):
        return json_rows(text, path, "conversation")
    if suffix not in (".csv", ".tsv"):
        return ((n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip())
    if (rows := table_rows(text, path, _names_a_text)) is None:
        raise no_header(path, "a column `prompt` or `conversation`")
    return ((line, row) for line, row in rows if _names_a_text([key for key in row if row[key]]))


def _names_a_text(header: Sequence[str]) -> bool:
    return any(name in _TEXT_KEYS or _names_a_transcript(name) for name in header)


def _names_a_transcript(key: str) -> bool:
    return key.endswith(("conversation", "transcript"))


def _conversation(row: Any) -> Conversation:
    if isinstance(row, str):
        return Conversation().followed_by("user", row.strip())
    fields = (
        {column_name(key): value for key, value in row.items()} if isinstance(row, dict) else {}
    )
    known = {key: fields[key] for key in Conversation.model_fields if fields.get(key)}
    if "chat_history" in known:
        return Conversation.model_validate(known)
    for key in ("messages", "conversations", "conversation", "prompt"):
        if isinstance(fields.get(key), list):
            return conversation_of([_message(each) for each in fields[key]])
    texts = {key: value.strip() for key, value in fields.items() if isinstance(value, str)}
    if transcript := next((texts[key] for key in texts if _names_a_transcript(key)), None):
        return Conversation.model_validate(known | _read_transcript(transcript))
    if key := next((key for key in _TEXT_KEYS if texts.get(key)), ""):
        known.pop(key, None)  # a `prompt` alone is what the user says, and not a scene
        extra = texts.get("input") if key == "instruction" else None
        message = f"{texts[key]}\n\n{extra}" if extra else texts[key]
        return Conversation.model_validate(known).followed_by("user", message)
    raise ValueError("A conversation needs `messages`, `chat_history`, or a `prompt` with text.")


def _message(given: Any) -> Message:
    """OpenAI's form, or ShareGPT's."""
    fields = given if isinstance(given, dict) else {}
    role = str(fields.get("role", fields.get("from"))).strip().lower()
    content = fields.get("content", fields.get("value"))
    return Message.model_validate({"role": _ROLES.get(role, role), "content": content})


def _read_transcript(text: str) -> dict[str, Any]:
    """Lines of `Name: message`. The first to speak is the user."""
    _, *parts = _SPEAKER.split(text)
    senders, messages = parts[::2] or ["User"], parts[1::2] or [text]
    return {
        "user_name": senders[0],
        "bot_name": next((name for name in senders if name != senders[0]), "Bot"),
        "chat_history": [
            {"sender": sender, "message": message.strip()}
            for sender, message in zip(senders, messages, strict=True)
        ],
    }


def _up_to_the_users_turn(conversation: Conversation) -> Conversation:
    """Training data ends with the answer, which is for the models to write."""
    history = list(conversation.chat_history)
    while history and not conversation.is_user(history[-1]):
        history.pop()
    if not history:
        raise ValueError(
            "No message is from the user, whose sender is `user` or the same as `user_name`."
        )
    if not history[-1].message.strip():
        raise ValueError("The user's last message is empty.")
    return conversation.model_copy(update={"chat_history": tuple(history)})
