"""Keeps text that spells a special token from becoming that token.

A tokenizer looks for its special tokens before it does anything else. So a mark is put inside
each spelling that must stay text, and a later stage of the tokenizer takes the mark out again.
Text with no such spelling is tokenized exactly as it always was.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby

import tokenizers
from tokenizers import normalizers, pre_tokenizers

_SHARED_PREFIX_DEPTH = 16


class Literals:
    """Adds the stages that remove marks to `tokenizer`."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        specials = [t for t in tokenizer.get_added_tokens_decoder().values() if t.special]
        self._marks: list[tuple[re.Pattern[str], str]] = []
        if early := [token.content for token in specials if not token.normalized]:
            stages = [normalizers.Replace(self._add_mark(early), ""), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([s for s in stages if s is not None])
        # These are looked for after the normalizer, so their mark has to outlast it.
        if late := [token.content for token in specials if token.normalized]:
            cuts = [pre_tokenizers.Split(self._add_mark(late), "removed"), tokenizer.pre_tokenizer]
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([c for c in cuts if c is not None])

    def mark(self, text: str) -> str:
        for spelling_start, mark in self._marks:
            text = spelling_start.sub(rf"\g<1>{mark}", text)
        return text

    def unmark(self, text: str) -> str:
        for _, mark in self._marks:
            text = text.replace(mark, "")
        return text

    def _add_mark(self, spellings: list[str]) -> str:
        # Digits pass unchanged through a template's filters (`tojson`, `upper`, `trim`).
        mark = str(10**23 + secrets.randbelow(9 * 10**23))
        first_characters = re.escape("".join({spelling[0] for spelling in spellings}))
        pattern = f"(?={_any_of(spellings)})([{first_characters}])"
        self._marks.append((re.compile(pattern), mark))
        return mark


def _any_of(words: Iterable[str], depth: int = _SHARED_PREFIX_DEPTH) -> str:
    """A pattern with common prefixes factored out, since there may be thousands of words."""
    ordered = sorted(words)
    if len(ordered) == 1 or not ordered[0]:
        return re.escape(ordered[0])
    if depth == 0:
        return f"(?:{'|'.join(map(re.escape, ordered))})"
    branches = (
        re.escape(first) + _any_of((word[1:] for word in group), depth - 1)
        for first, group in groupby(ordered, key=lambda word: word[0])
    )
    return f"(?:{'|'.join(branches)})"
