"""Puts pydantic's validation errors into words."""

from collections.abc import Mapping, Sequence
from typing import Any

_MAX_PROBLEMS = 30
_MAX_PLACE_LENGTH = 120
_MAX_TEXT_LENGTH = 300
_PLAINER = {
    "extra_forbidden": "This key is not supported. Remove it",
    # Pydantic's own words for these two name our classes.
    "model_type": "Input should be a JSON object",
    "model_attributes_type": "Input should be a JSON object",
}


def describe_problems(problems: Sequence[Mapping[str, Any]]) -> tuple[str, str | None]:
    """A message such as `messages[0].role: Field required.`, and the first problem's place."""
    sentences = []
    for problem in problems[:_MAX_PROBLEMS]:
        text = _PLAINER.get(problem["type"], problem["msg"][:_MAX_TEXT_LENGTH])
        text = text.removeprefix("Value error, ").rstrip(".")
        place = _place(problem)
        sentences.append(f"{place}: {text}." if place else f"{text}.")
    if len(problems) > _MAX_PROBLEMS:
        sentences.append(f"There are {len(problems) - _MAX_PROBLEMS} more problems.")
    return " ".join(sentences), _place(problems[0]) or None


def _place(problem: Mapping[str, Any]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    return "".join(steps).removeprefix(".")[:_MAX_PLACE_LENGTH]
