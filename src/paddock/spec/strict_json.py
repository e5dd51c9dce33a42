"""Parses JSON from outside, so that nothing later can trip over its depth, size or values."""

import math
from typing import Any

from pydantic_core import from_json

MAX_DEPTH = 64
MAX_VALUES = 300_000  # above any context's worth of token ids
MAX_KEYS = 10_000  # in one object: pydantic builds an error for each that it does not know

_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels"


def parse_json(text: str | bytes) -> Any:
    """Raises `ValueError` with the cause. NaN, infinity and lone surrogates are refused."""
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
