"""Token ids to text, one token at a time."""

import codecs
from collections.abc import Sequence

from paddock.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_UNFINISHED_BYTES = 3


class Detokenizer:
    """Holds the first bytes of a character until the rest arrive.

    `after` is the ids that the text continues. Without them it is a text of its own, and loses the
    space that a SentencePiece-style tokenizer puts before every text.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._utf8 = _Utf8Decoder(errors="replace")
        self._drop_space = tokenizer.adds_leading_space and not after
        for token_id in after[-_MAX_UNFINISHED_BYTES:]:
            self.push(token_id)

    def push(self, token_id: int) -> str:
        raw = self._tokenizer.token_bytes(token_id)
        if self._drop_space:
            raw = raw.removeprefix(b" ")
            self._drop_space = False
        return self._utf8.decode(raw)

    def flush(self) -> str:
        """A character that was never finished becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)
