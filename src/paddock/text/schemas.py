"""Limits on a JSON schema, which keep llguidance's compiler quick and within its stack."""

import json
from collections.abc import Iterator
from typing import Any

from paddock.errors import InvalidRequestError
from paddock.text.checks import check_nesting, check_unicode

MAX_CHARACTERS = 200_000
MAX_VALUES = 10_000
MAX_KEYS = 1_000  # in one object: compiling optional properties takes quadratic time
MAX_PATTERN_PROPERTIES = 32  # every pair is checked for overlap
# The compiler recurses through `$ref`s, and overflows an 8 MiB stack at about 3,000 of these.
MAX_REFERENCE_DEPTH = 1_000


def check_schema(schema: dict[str, Any]) -> None:
    check_nesting(schema, "The JSON schema")
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise InvalidRequestError("The JSON schema holds a number that is not finite.") from None
    _check(len(text), MAX_CHARACTERS, "characters")
    check_unicode(text, "The JSON schema")

    values = list(_walk(schema, depth=0, scope=0))
    _check(len(values), MAX_VALUES, "values")
    patterns = 0
    references: dict[tuple[int, str], int] = {}
    for value, depth, scope in values:
        if isinstance(value, dict):
            _check(len(value), MAX_KEYS, "keys in one object")
            if isinstance(listed := value.get("patternProperties"), dict):
                patterns += len(listed)
            if isinstance(target := value.get("$ref"), str):
                references[scope, target] = max(depth, references.get((scope, target), 0))
    _check(patterns, MAX_PATTERN_PROPERTIES, "patternProperties")
    # No chain of references can be deeper than all of them end to end.
    _check(sum(references.values()), MAX_REFERENCE_DEPTH, "levels of nesting around its $refs")


def _walk(value: Any, depth: int, scope: int) -> Iterator[tuple[Any, int, int]]:
    """Every value, with its depth and the `$id` scope that its references are relative to."""
    if isinstance(value, dict) and any(isinstance(value.get(key), str) for key in ("$id", "id")):
        scope = id(value)
    yield value, depth, scope
    if isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _walk(child, depth + 1, scope)


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequestError(
            f"The JSON schema has {count} {what}, and the limit is {limit}. Simplify it."
        )
