"""Holds generation to a grammar, through llguidance. Import it only when a request needs it."""

from collections.abc import Collection

import llguidance
import numpy as np
from numpy.typing import NDArray

from paddock.errors import InvalidRequestError
from paddock.text.schemas import MAX_KEYS
from paddock.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(max_items_in_row=5 * MAX_KEYS, verbose_errors=False)
# Forcing works out all the text that a grammar leaves no choice in, at every step and on the
# engine's thread. Without it, a step costs the same however long that text is.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_MAX_REASON_CHARACTERS = 500


class GrammarCompiler:
    """Building one indexes the whole vocabulary. Both that and `compile` block."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        if not end_ids:
            raise InvalidRequestError(
                "This model names no end-of-text token, so its output cannot be constrained. "
                "Set eos_token_id in its generation_config.json."
            )
        self._vocabulary = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Vocabulary(tokenizer, end_ids)), eos_token=sorted(end_ids)
        )

    def compile(self, lark: str) -> "GrammarConstraint":
        """The constraint before any token. Each candidate takes a `copy`."""
        matcher = llguidance.LLMatcher(
            self._vocabulary, _OPTIONS + lark, log_level=0, limits=_LIMITS
        )
        start = GrammarConstraint(matcher, self._vocabulary.vocab_size)
        start.allowed()  # refuses a bad grammar now, before any compute
        return start


class GrammarConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._size = vocabulary_size

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy(), self._size)

    def allowed(self) -> NDArray[np.bool_]:
        bias = np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8)
        # A failed matcher allows end-of-text, which would pass broken JSON off as finished.
        if self._matcher.is_error():
            raise _unusable(self._matcher)
        return bias[: self._size].astype(np.bool_)

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)


class _Vocabulary:
    """A tokenizer as llguidance wants it, with the same bytes that the detokenizer gives."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        self.eos_token_id = min(end_ids)
        self.special_token_ids = sorted({*tokenizer.special_ids, *end_ids})
        self.tokens = [tokenizer.token_bytes(i) for i in range(tokenizer.size)]
        self._tokenizer = tokenizer

    def __call__(self, raw: bytes) -> list[int]:
        return self._tokenizer.encode(raw.decode(errors="replace"))


def _unusable(matcher: llguidance.LLMatcher) -> InvalidRequestError:
    reason = matcher.get_error().partition("\n")[0]
    reason = reason.partition("failed to compile JSON schema: ")[2] or reason
    return InvalidRequestError(
        f"The JSON schema cannot be enforced: {reason[:_MAX_REASON_CHARACTERS]}"
    )
