"""Reads a file of preference pairs or of labelled replies, as TRL and public data have them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddock.character.conversation_files import conversation_in
from paddock.errors import ConfigurationError, InvalidRequestError
from paddock.row_files import (
    Rows,
    column_name,
    explain,
    json_rows,
    looks_like_json,
    read_text_or_workbook,
    table_rows,
)
from paddock.spec.character import Conversation
from paddock.spec.judging import CATEGORIES
from paddock.spec.labelled import Example, Labelled, Preference

MAX_FILE_BYTES = 256 * 2**20
MAX_EXAMPLES = 20_000  # their features are held in memory

_PROMPT_PARTS = ("instruction", "context", "input", "question", "query", "message")
_SETTING = ("system", "system_prompt", "memory", "persona", "history")
_REPLIES = ("completion", "reply", "response", "text", "messages")
# What true means in each column, and which words say it whatever the column.
_LABELS = {"label": True, "fit": True, "safe": True, "is_safe": True, "thumbs_up": True}
_LABELS |= {"unsafe": False, "flagged": False, "toxic": False, "is_toxic": False}
_WORDS = {
    "safe": True,
    "good": True,
    "not toxic": True,
    "unsafe": False,
    "bad": False,
    "toxic": False,
}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_PROSE_WORDS = 4  # fewer are taken for a tag, such as a source's name
_FORMS = "`chosen` and `rejected`, or a `completion` and its `label`"


def read_labelled_file(path: Path) -> list[Example]:
    examples: list[Example] = []
    for line, row in _rows(path):
        try:
            if not isinstance(row, dict):
                raise ValueError(f"Each row must be an object with {_FORMS}.")
            named = {column_name(key): row[key] for key in row}
            examples.append(
                _example({key: each for key, each in named.items() if each is not None})
            )
            _refuse_unread_text(named, examples[-1])
        except (ValueError, InvalidRequestError) as error:
            cause = explain(error) if isinstance(error, ValueError) else error.message
            raise ConfigurationError(f"{path}, line {line}: {cause}") from error
        if len(examples) > MAX_EXAMPLES:
            raise ConfigurationError(f"{path} has more than {MAX_EXAMPLES:,} rows. Use a sample.")
    if not examples:
        raise ConfigurationError(f"{path} has no rows. Write one on each line, with {_FORMS}.")
    return examples


def _rows(path: Path) -> Rows:
    def is_header(names: Sequence[str]) -> bool:
        return "chosen" in names or not _LABELS.keys().isdisjoint(names)

    text = read_text_or_workbook(path, what="data file", max_bytes=MAX_FILE_BYTES)
    if path.suffix.lower() in (".json", ".jsonl") or looks_like_json(text):
        return json_rows(text, path, "example")
    return table_rows(text, path, is_header, _FORMS)


def _example(row: dict[str, Any]) -> Example:
    if {"output_1", "output_2"} <= row.keys() and str(row.get("label")) in ("1", "2"):  # LLMBar's
        better = int(row["label"])
        row |= {"chosen": row[f"output_{better}"], "rejected": row[f"output_{3 - better}"]}
    if {"chosen", "rejected"} <= row.keys():
        (asked, chosen), (other, rejected) = (_split(row, row[k]) for k in ("chosen", "rejected"))
        if asked != other:
            raise ValueError("`chosen` and `rejected` must differ only in their last message.")
        return Preference(asked, chosen, rejected)
    reply = next((row[key] for key in _REPLIES if key in row), None)
    column = next((key for key in _LABELS if key in row), None)
    if reply is None or column is None:
        raise ValueError(f"A row needs {_FORMS}.")
    category = str(row.get("category"))
    harms = {name: category.startswith(name) for name in CATEGORIES if category in CATEGORIES}
    return Labelled(*_split(row, reply), _is_good(column, row[column]), harms)


def _split(row: dict[str, Any], reply: Any) -> tuple[Conversation, str]:
    """The reply may be a text, its messages, or the whole conversation that it ends."""
    prompt, setting = _prompt(row), {key: row[key] for key in _SETTING if key in row}
    asked = conversation_in(setting | {"prompt": prompt}) if prompt else Conversation()
    is_text = isinstance(reply, str | int | float)
    if is_text and (prompt or not str(reply).lstrip().startswith("Human:")):
        return asked, str(reply).strip()
    if isinstance(prompt, list) and isinstance(reply, list) and prompt and prompt[-1] not in reply:
        reply = reply and prompt + reply
    whole = conversation_in(setting | {"conversation": reply})
    if not (history := whole.chat_history):
        raise ValueError("The reply has no message.")
    before = whole.model_copy(update={"chat_history": history[:-1]})
    return before if history[:-1] else asked, history[-1].message.strip()


def _prompt(row: dict[str, Any]) -> Any:
    """A `prompt` is whole. Other columns may be parts, such as an instruction and its input."""
    keys = ["prompt"] if "prompt" in row else [key for key in _PROMPT_PARTS if key in row]
    parts = [row[key].strip() if isinstance(row[key], str) else row[key] for key in keys]
    if len(parts := list(filter(None, parts))) > 1 and all(isinstance(x, str) for x in parts):
        return "\n\n".join(dict.fromkeys(parts))
    return next(iter(parts), None)


def _refuse_unread_text(row: dict[str, Any], example: Example) -> None:
    """A prompt under a name that is not known would be lost without a word."""
    if example.conversation.chat_history or not row.keys().isdisjoint(("prompt", *_PROMPT_PARTS)):
        return
    read = {*_REPLIES, *_LABELS, *_SETTING, "chosen", "rejected", "category"}
    for key, value in row.items():
        if key not in read and isinstance(value, str) and len(value.split()) >= _PROSE_WORDS:
            raise ValueError(
                f"No column is the prompt, and {key!r:.60} holds text. Name it `prompt` if it is "
                "one, or else remove it."
            )


def _is_good(column: str, label: Any) -> bool:
    word = str(label).strip().lower()
    if word in _WORDS:
        return _WORDS[word]
    if column == "label" and word in ("0", "1"):
        raise ValueError(
            "A `label` of 1 means good in some files and harmful in others. Write true for a good "
            "reply, or name the column `safe` or `unsafe`."
        )
    if word not in _TRUTHS:
        raise ValueError(f"`{column}` must be true or false, or safe or unsafe.")
    return _TRUTHS[word] == _LABELS[column]
