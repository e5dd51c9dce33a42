"""Holds generation to a grammar, through llguidance. Import it only when a request needs it."""

from collections.abc import Collection

import llguidance
import numpy as np
from numpy.typing import NDArray

from paddock.errors import InvalidRequestError
from paddock.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_MAX_REASON_CHARACTERS = 500


class GrammarCompiler:
    """Building one indexes the whole vocabulary. Both that and `compile` block."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        if not end_ids:
            raise InvalidRequestError(
                "This model names no end-of-text token, so its output cannot be constrained. "
                "Set eos_token_id in its generation_config.json."
            )
        self._end_mask = np.zeros(tokenizer.size, dtype=np.bool_)
        self._end_mask[list(end_ids)] = True
        self._vocabulary = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Vocabulary(tokenizer, end_ids)), eos_token=sorted(end_ids)
        )

    def compile(self, lark: str) -> "Grammar":
        matcher = llguidance.LLMatcher(self._vocabulary, lark, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some schemas show only now that nothing can satisfy them
        if matcher.is_error():
            raise _unusable(matcher)
        return Grammar(matcher, self._end_mask)


class Grammar:
    """One request's compiled grammar."""

    def __init__(self, start: llguidance.LLMatcher, end_mask: NDArray[np.bool_]) -> None:
        self._start = start
        self.end_mask = end_mask
        self.failure: InvalidRequestError | None = None

    def new_constraint(self) -> "GrammarConstraint":
        return GrammarConstraint(self, self._start.deep_copy())


class GrammarConstraint:
    """Never raises on the engine's thread: it ends the candidate and sets `Grammar.failure`."""

    def __init__(self, grammar: Grammar, matcher: llguidance.LLMatcher) -> None:
        self._grammar = grammar
        self._matcher = matcher

    def allowed(self) -> NDArray[np.bool_]:
        bias = np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8)
        if self._matcher.is_error():
            self._grammar.failure = _unusable(self._matcher)
            return self._grammar.end_mask
        return bias[: len(self._grammar.end_mask)].astype(np.bool_)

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
        self._special = frozenset(self.special_token_ids)
        self._id_of_byte = {
            raw[0]: i
            for i, raw in enumerate(self.tokens)
            if len(raw) == 1 and i not in self._special
        }
        # Text after a line break gets no leading space from a SentencePiece-style tokenizer.
        self._lead = "\n" if tokenizer.adds_leading_space else ""
        self._lead_length = len(tokenizer.encode(self._lead))

    def __call__(self, raw: bytes) -> list[int]:
        """Tokenizes text that the grammar forces, as the model would have written it."""
        text = self._tokenizer.literals.mark(raw.decode(errors="ignore"))
        ids = self._tokenizer.encode(self._lead + text)[self._lead_length :]
        if b"".join(self.tokens[i] for i in ids) == raw and self._special.isdisjoint(ids):
            return ids
        return [self._id_of_byte[byte] for byte in raw if byte in self._id_of_byte]


def _unusable(matcher: llguidance.LLMatcher) -> InvalidRequestError:
    reason = matcher.get_error().partition("\n")[0]
    reason = reason.partition("failed to compile JSON schema: ")[2] or reason
    return InvalidRequestError(
        f"The JSON schema cannot be enforced: {reason[:_MAX_REASON_CHARACTERS]}"
    )
