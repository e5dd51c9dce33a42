"""The base of every serialisable record, and how JSON from outside becomes one."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, SecretStr
from pydantic_core import from_json

_MAX_PROBLEMS = 30
_MAX_PLACE_LENGTH = 120
_MAX_TEXT_LENGTH = 300
_PLAINER = {
    "extra_forbidden": "This key is not supported. Remove it",
    # Pydantic's own words for these two name our classes.
    "model_type": "Input should be a JSON object",
    "model_attributes_type": "Input should be a JSON object",
}

ONE_LINE = r"^[^\x00-\x1f\x7f]*$"
SIMPLE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
_PATTERNS_IN_WORDS = {
    ONE_LINE: "It must be one line, with no tab or other control character",
    SIMPLE_NAME: (
        "Use up to 64 letters, digits, dots, dashes and underscores, "
        "and start with a letter or a digit"
    ),
}

MAX_DEPTH = 64
MAX_VALUES = 300_000  # above any context's worth of token ids
MAX_KEYS = 10_000  # in one object: pydantic builds an error for each that it does not know

_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels"


class Record(BaseModel):
    """Immutable, and strict about keys so that a misspelt one is never dropped silently."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def list_synonyms(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """For a model's `json_schema_extra`: pydantic leaves out a field's second name."""
    properties = schema["properties"]
    for name, field in model.model_fields.items():
        if isinstance(field.validation_alias, AliasChoices) and name in properties:
            for synonym in field.validation_alias.choices[1:]:
                properties[synonym] = properties[name] | {"description": f"The same as `{name}`"}


def pasted_secret(given: SecretStr | None, what: str, max_length: int) -> SecretStr | None:
    """For a validator: without the whitespace around it, and None if that is all there is."""
    text = given.get_secret_value().strip() if given else ""
    if len(text) > max_length or not re.fullmatch(r"[!-~]*", text):
        raise ValueError(f"The {what} holds a space or an odd character. Copy it again")
    return SecretStr(text) if text else None


def describe_problems(problems: Sequence[Mapping[str, Any]]) -> tuple[str, str | None]:
    """A message such as `messages[0].role: Field required.`, and the first problem's place."""
    sentences = []
    for problem in problems[:_MAX_PROBLEMS]:
        text = _PLAINER.get(problem["type"], problem["msg"][:_MAX_TEXT_LENGTH])
        text = _PATTERNS_IN_WORDS.get(problem.get("ctx", {}).get("pattern"), text)
        text = text.removeprefix("Value error, ").rstrip(".")
        place = _place(problem)
        sentences.append(f"{place}: {text}." if place else f"{text}.")
    if len(problems) > _MAX_PROBLEMS:
        sentences.append(f"There are {len(problems) - _MAX_PROBLEMS} more problems.")
    return " ".join(sentences), _place(problems[0]) or None


def _place(problem: Mapping[str, Any]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    return "".join(steps).removeprefix(".")[:_MAX_PLACE_LENGTH]


def parse_json(text: str | bytes) -> Any:
    """So that nothing later can trip over the document's depth, size or values.

    Raises `ValueError` with the cause. NaN, infinity and lone surrogates are refused.
    """
    try:
        document = from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ValueError(_TOO_DEEP) from error
        raise
    level, seen = [document], 0
    for _ in range(MAX_DEPTH + 1):
        seen += len(level)
        if seen > MAX_VALUES:
            raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values")
        level = _children(level)
        if not level:
            return document
    raise ValueError(_TOO_DEEP)


def _children(values: list[Any]) -> list[Any]:
    children: list[Any] = []
    for value in values:
        if isinstance(value, dict):
            if len(value) > MAX_KEYS:
                raise ValueError(f"an object in it has more than the limit of {MAX_KEYS:,} keys")
            children += value.values()
        elif isinstance(value, list):
            children += value
        elif isinstance(value, float) and not math.isfinite(value):
            raise ValueError("it has a number too large to represent")
    return children
