"""Keeps text that spells a special token from becoming that token.

A tokenizer looks for its special tokens before it does anything else. So a mark is put inside
each spelling that must stay text, and a later stage of the tokenizer takes the mark out again.
Text with no such spelling is tokenized exactly as it always was.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby, pairwise

import tokenizers
from tokenizers import normalizers, pre_tokenizers

_SHARED_PREFIX_DEPTH = 16


class Literals:
    """Adds the stages that remove marks to `tokenizer`."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        specials = [t for t in tokenizer.get_added_tokens_decoder().values() if t.special]
        self._marks: list[_Mark] = []
        if early := [token.content for token in specials if not token.normalized]:
            stages = [normalizers.Replace(self._add_mark(early), ""), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([s for s in stages if s is not None])
        # These are looked for after the normalizer, so their mark has to outlast it.
        if late := [token.content for token in specials if token.normalized]:
            cuts = [pre_tokenizers.Split(self._add_mark(late), "removed"), tokenizer.pre_tokenizer]
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([c for c in cuts if c is not None])

    def mark(self, text: str) -> str:
        for mark in self._marks:
            text = mark.spelling_start.sub(rf"\g<1>{mark.text}", text)
        return text

    def join(self, pieces: Sequence[str]) -> str:
        """The pieces in a row. A special token that no one piece spells whole stays text."""
        text = "".join(pieces)
        seams = list(accumulate(map(len, pieces), initial=0))
        marks = {seam: mark.text for mark in self._marks for seam in mark.crossed(text, seams)}
        cuts = pairwise([0, *sorted(marks), len(text)])
        return "".join(text[start:end] + marks.get(end, "") for start, end in cuts)

    def seal(self, text: str) -> str:
        """For text whose neighbour is not known: nothing after it can finish a spelling."""
        body = text.rstrip()  # as a template may
        marks = "".join(mark.text for mark in self._marks if mark.is_begun_by_end_of(body))
        return body + marks + text[len(body) :]

    def unmark(self, text: str) -> str:
        for mark in self._marks:
            text = text.replace(mark.text, "")
        return text

    def _add_mark(self, spellings: list[str]) -> str:
        self._marks.append(_Mark(spellings))
        return self._marks[-1].text


class _Mark:
    """One mark, and the spellings that it breaks."""

    def __init__(self, spellings: list[str]) -> None:
        # Digits pass unchanged through a template's filters (`tojson`, `upper`, `trim`).
        self.text = str(10**23 + secrets.randbelow(9 * 10**23))
        first_characters = re.escape("".join({spelling[0] for spelling in spellings}))
        self.spelling_start = re.compile(f"(?={_any_of(spellings)})([{first_characters}])")
        self._ordered = sorted(spellings)
        self._spellings = frozenset(spellings)
        self._lengths = sorted(set(map(len, spellings)))

    def crossed(self, text: str, seams: Sequence[int]) -> Iterable[int]:
        """Those of `seams` that lie inside a spelling. The last of them is the text's end."""
        for match in self.spelling_start.finditer(text):
            start = match.start()
            seam = seams[bisect_right(seams, start)]
            ends = (start + length for length in self._lengths)
            if any(text[start:end] in self._spellings for end in ends if seam < end <= len(text)):
                yield seam

    def is_begun_by_end_of(self, text: str) -> bool:
        for length in range(1, min(len(text) + 1, self._lengths[-1])):
            place = bisect_right(self._ordered, ending := text[-length:])
            if place < len(self._ordered) and self._ordered[place].startswith(ending):
                return True
        return False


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
