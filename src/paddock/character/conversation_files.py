"""Reads a user's file of conversations, in the forms that training data comes in."""

import ast
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paddock.character.messages import conversation_of
from paddock.errors import ConfigurationError, InvalidRequestError
from paddock.row_files import (
    Rows,
    Say,
    column_name,
    explain,
    json_rows,
    left_out,
    looks_like_json,
    read_text_or_workbook,
    refuse_fence,
    table_rows,
)
from paddock.spec.arena import MAX_CONVERSATIONS
from paddock.spec.character import Conversation
from paddock.spec.requests import Message

MAX_FILE_BYTES = 64 * 1024 * 1024

_TEXT_KEYS = ("prompt", "message", "question", "instruction", "input", "text")
_TURN_KEYS = ("messages", "conversations", "conversation", "contents", "prompt")
_SINGULARS = {f"{key}s": key for key in _TEXT_KEYS if key != "message"}
_ANSWER_KEYS = ("output", "completion", "response", "answer")
_MEMORY_KEYS = ("memory", "system", "system_prompt", "persona", "personas")
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
}
_LIST_OF_TURNS = re.compile(r"""\[\s*(\{\s*["']|\[\s*["']|\]$)""")

# In a transcript, whose lines are `Name: message`:
_LABEL = re.compile(r"^(\{\{\w+\}\}|[^\W\d][\w '.-]{0,30}):(?!//)[ \t]*", re.MULTILINE)
_USERS = {"user", "human", "customer", "me", "you", "q", "user 1", "{{user}}"}
_BOTS = {"bot", "assistant", "ai", "gpt", "chatgpt", "model", "agent", "a", "user 2", "{{char}}"}
_SYSTEM = "system"
# Words that people put before a colon inside a message.
_HEADINGS = {"note", "ps", "p.s.", "example", "hint", "context", "warning", "edit", "input", "text"}


class ConversationRow(NamedTuple):
    conversation: Conversation  # up to the user's last message
    answer: str = ""  # to that, if the file has one


def read_conversations(path: Path, say: Say = lambda _: None) -> list[Conversation]:
    return [each.conversation for each in read_conversation_rows(path, say)]


def read_conversation_rows(path: Path, say: Say = lambda _: None) -> list[ConversationRow]:
    """JSON Lines, a table, or plain text with one user's message on each line.

    `say` is told of a table's rows that hold no conversation.
    """
    text = read_text_or_workbook(path, what="conversation file", max_bytes=MAX_FILE_BYTES)
    conversations = []
    for line, row in _rows(text, path, say):
        try:
            conversations.append(_conversation_row(row))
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


def _rows(text: str, path: Path, say: Say) -> Rows:
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl") or looks_like_json(text):
        return json_rows(text, path, "conversation")
    if suffix not in (".csv", ".tsv", ".xlsx"):
        return ((n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip())
    rows = table_rows(text, path, _names_a_text, "a column `prompt` or `conversation`")
    return _with_text(rows, path, say)


def _with_text(rows: Rows, path: Path, say: Say) -> Rows:
    blank = []
    for line, row in rows:
        if _names_a_text([key for key in row if row[key]]):
            yield line, row
        else:
            blank.append(line)
    if blank:
        say(left_out(path, blank, "no conversation"))


def _names_a_text(header: Sequence[str]) -> bool:
    known = {*_TEXT_KEYS, *_TURN_KEYS, *_SINGULARS, "chat_history"}
    return any(name in known or _names_a_transcript(name) for name in header)


def _names_a_transcript(key: str) -> bool:
    return key.removesuffix("s").endswith(("conversation", "transcript"))


def _conversation_row(row: Any) -> ConversationRow:
    asked = _up_to_the_users_turn(whole := conversation_in(row))
    fields = _fields(row) if isinstance(row, dict) else {}
    turns = (each.message for each in whole.chat_history[len(asked.chat_history) :])
    answers = (*turns, *map(fields.get, _ANSWER_KEYS))
    return ConversationRow(
        asked, next((each for each in answers if isinstance(each, str)), "").strip()
    )


def conversation_in(row: Any) -> Conversation:
    """The whole of a row's. Raises `ValueError` or `InvalidRequestError`."""
    if isinstance(row, str):
        refuse_fence(row)
        return Conversation().followed_by("user", row.strip())
    fields = _fields(row) if isinstance(row, dict) else {}
    given = {key: fields[key] for key in Conversation.model_fields if key in fields}
    if isinstance(fields.get("chat_history"), list) and _is_own_form(fields["chat_history"][0]):
        return Conversation.model_validate(given)
    given.pop("chat_history", None)
    key, read = _dialogue(fields)
    given.pop(key, None)  # a `prompt` alone is what the user says, and not a scene
    user, bot = read.get("user_name", "User"), read.get("bot_name", "Bot")
    memory = [fields.get(each) for each in (*_MEMORY_KEYS, *_persona_keys(bot))]
    scene = [f"{user}'s persona: {fields[each]}" for each in _persona_keys(user) if each in fields]
    texts = {
        "memory": _joined([*memory, read.get("memory")]),
        "prompt": _joined([given.get("prompt"), *scene, read.get("prompt")]),
    }
    if "user_name" in given:  # the senders must go on meaning the same people
        for each in read["chat_history"]:
            each["sender"] = "user" if each["sender"] == user else each["sender"]
    return Conversation.model_validate(read | given | texts)


def _is_own_form(turn: Any) -> bool:
    return not isinstance(turn, list) and not (
        isinstance(turn, dict) and {"role", "from"} & {*turn}
    )


def _fields(row: dict[str, Any]) -> dict[str, Any]:
    """Those that are not empty, by their usual names. A table keeps a list of turns as text."""
    fields = {}
    for name, given in row.items():
        key, value = column_name(name), given.strip() if isinstance(given, str) else given
        key = _SINGULARS.get(key, key)
        is_for_turns = key in (*_TURN_KEYS, "history", "chat_history") or _names_a_transcript(key)
        if is_for_turns and isinstance(value, str) and _LIST_OF_TURNS.match(value):
            value = _parse_turns(key, value)
        if value or value == 0:
            fields[key] = str(value) if isinstance(value, int | float) else value
    return fields


def _parse_turns(key: str, text: str) -> Any:
    """Pandas writes a list as Python does, and other programs as JSON."""
    try:
        return ast.literal_eval(text) if re.match(r"[\[{\s]*'", text) else json.loads(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"`{key}` starts as a list of turns, but is not valid JSON.") from None


def _dialogue(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The key that holds what is said, and the fields of a `Conversation` that come from it."""
    transcripts = [key for key in fields if _names_a_transcript(key)]
    for key in (*_TURN_KEYS, *transcripts):
        if isinstance(fields.get(key), list):
            return key, _from_turns(fields[key])
    if key := next((key for key in transcripts if isinstance(fields[key], str)), ""):
        names = (str(fields.get(name, "")) for name in ("user_name", "bot_name"))
        return key, _read_transcript(fields[key], *names)
    if key := next((k for k in (*_TEXT_KEYS, "messages") if isinstance(fields.get(k), str)), ""):
        said = _joined([fields[key], fields.get("input") if key == "instruction" else None])
        earlier = fields.get("history") or fields.get("chat_history") or []
        if not isinstance(earlier, list):
            raise ValueError("The history should be a list of [user, bot] pairs, or of turns.")
        return key, _from_turns([*earlier, {"role": "user", "content": said}])
    if isinstance(fields.get("chat_history"), list):
        return "chat_history", _from_turns(fields["chat_history"])
    raise ValueError("A conversation needs `messages`, `chat_history`, or a `prompt` with text.")


def _from_turns(turns: Sequence[Any]) -> dict[str, Any]:
    messages = []
    for turn in turns:
        if isinstance(turn, list) and len(turn) == 2:  # Alpaca's history
            messages += [
                _message({"role": r, "content": t})
                for r, t in zip(("user", "bot"), turn, strict=True)
            ]
        else:
            messages.append(_message(turn))
    return conversation_of(messages).model_dump()


def _message(given: Any) -> Message:
    """OpenAI's form, ShareGPT's or Gemini's. A character has no tools, so calls become text."""
    fields = given if isinstance(given, dict) else {}
    role = str(fields.get("role", fields.get("from"))).strip().lower()
    role = _ROLES.get(role, role)
    content = next((fields[key] for key in ("content", "value", "parts") if key in fields), None)
    if isinstance(content, list):
        content = "\n".join(map(_text_of_part, content))
    if calls := fields.get("tool_calls") or fields.get("function_call"):
        content = _joined([content, f"[Tool call: {json.dumps(calls, ensure_ascii=False)}]"])
    if role == "tool":
        role, content = "assistant", f"[Tool result: {content}]"
    if content is None and "content" not in fields:
        raise ValueError("Each turn needs a `role` and a `content`, or `from` and `value`.")
    return Message.model_validate({"role": role, "content": content})


def _text_of_part(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError("A message has a part that is not text, such as an image. Remove it.")
    return text


def _persona_keys(name: str) -> tuple[str, str]:
    return f"{column_name(name)}_persona", f"{column_name(name)}_personas"


def _joined(texts: Sequence[Any]) -> str:
    """A persona is often a list of sentences."""
    lines = (line for each in texts for line in (each if isinstance(each, list) else [each]))
    present = [line for line in lines if line]
    if not all(isinstance(line, str) for line in present):
        raise ValueError("A memory, a persona, a prompt and a message must each be text.")
    return "\n\n".join(present)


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


def _read_transcript(text: str, user_name: str | None, bot_name: str | None) -> dict[str, Any]:
    """The fields of a `Conversation`. A label that is nobody's name stays part of its message."""
    labels = [match[1] for match in _LABEL.finditer(text)]
    user, speakers = _cast(labels, user_name, bot_name)
    starts = [match for match in _LABEL.finditer(text) if match[1].casefold() in speakers]
    if not starts:
        return {"chat_history": [{"sender": "user", "message": text}]}
    ends = [*(match.start() for match in starts[1:]), len(text)]
    lines = [(m[1], text[m.end() : end].strip()) for m, end in zip(starts, ends, strict=True)]
    spoken = [(name, message) for name, message in lines if name.casefold() != _SYSTEM]
    own = next((name for name, _ in spoken if name.casefold() == user), "User")
    return {
        "memory": "\n\n".join(message for name, message in lines if name.casefold() == _SYSTEM),
        "prompt": text[: starts[0].start()].strip(),
        "user_name": own,
        "bot_name": next((name for name, _ in spoken if name.casefold() != user), "Bot"),
        "chat_history": [
            {"sender": own if name.casefold() == user else name, "message": message}
            for name, message in spoken
        ],
    }


def _cast(
    labels: Sequence[str], user_name: str | None, bot_name: str | None
) -> tuple[str, set[str]]:
    """The user's label, and every label that starts a message, in lower case."""
    names = [each.casefold() for each in labels if each.casefold() not in _HEADINGS]
    users = {user_name.casefold()} if user_name and user_name.casefold() in names else _USERS
    bots = {bot_name.casefold()} if bot_name and bot_name.casefold() in names else _BOTS - users
    others = [name for name in names if name not in bots and name != _SYSTEM]
    user = next((name for name in others if name in users), others[0] if others else "user")
    # Whoever speaks twice is someone.
    counts = Counter(name for name in names if name not in (user, _SYSTEM))
    replying = {name for name in counts if name in bots or counts[name] > 1}
    if counts and not replying:
        only = next(iter(counts))
        if user not in names[names.index(only) :]:
            label = next(each for each in labels if each.casefold() == only)
            raise ValueError(
                f"`{label}:` may be the bot's answer, or part of the user's message. If it is the "
                "bot, name it in a column `bot_name`. If not, start that line with a space."
            )
        replying = {only}
    return user, {user, _SYSTEM, *replying}
