"""Tokenizes texts that begin alike without reading the common part more than once."""

from bisect import bisect_left
from collections.abc import Sequence

from paddock.text.tokenizer import Tokenizer

_OVERLAP_CHARACTERS = 256
_AGREEING_TOKENS = 8


class SplicingEncoder:
    """Gives the ids that `Tokenizer.encode` would, for texts that start as `first` does.

    Only a text's ending is tokenized, from a little before the point where it parts from `first`.
    Cutting there may spoil the first few tokens, so the ending is joined on only if its last
    shared tokens have come back into step with those of `first`.
    """

    def __init__(self, tokenizer: Tokenizer, first: str, first_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._first = first
        self._first_ids = list(first_ids)

    def encode(self, text: str) -> list[int]:
        if text == self._first:
            return self._first_ids
        cut = shared_length(self._first, text) - _OVERLAP_CHARACTERS
        if cut > 0:
            known = self._tokenizer.encode(self._first[cut:])
            wanted = self._tokenizer.encode(text[cut:])
            agreed = shared_length(known, wanted) - _AGREEING_TOKENS
            if agreed > 0 and self._first_ids[agreed - len(known) :] == known[agreed:]:
                return self._first_ids[: agreed - len(known)] + wanted[agreed:]
        return self._tokenizer.encode(text)


def shared_length(left: Sequence[object], right: Sequence[object]) -> int:
    """The length of the common beginning. Comparing slices keeps the long loops in C."""
    ends = range(1, min(len(left), len(right)) + 1)
    return bisect_left(ends, True, key=lambda end: left[:end] != right[:end])
