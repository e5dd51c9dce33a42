"""Fills a template such as `{bot_name}: {message}`, and keeps its pieces apart."""

import string
from collections.abc import Callable, Sequence
from functools import lru_cache

Join = Callable[[Sequence[str]], str]  # `Literals.join`, where there is a tokenizer


def fill(template: str, **values: str) -> list[str]:
    """The pieces of what `template.format(**values)` gives."""
    return [text if name is None else values[name] for text, name in _parse(template)]


@lru_cache(maxsize=256)
def _parse(template: str) -> Sequence[tuple[str, str | None]]:
    """`check_template` has seen that the placeholders are plain names."""
    parts: list[tuple[str, str | None]] = []
    literal = ""
    for text, name, _, _ in string.Formatter().parse(template):
        literal += text  # a doubled brace ends a run of text, too
        if name is not None:
            parts += [(literal, None), ("", name)]
            literal = ""
    return (*parts, (literal, None))
