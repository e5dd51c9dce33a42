"""The reward that needs no model: finished, not empty, likely, and no repeat of anything."""

import re
from collections.abc import Sequence
from statistics import fmean

from paddock.spec.character import Conversation

BLANK_SCORE = -100.0
WORDLESS_SCORE = -50.0
LOWEST_LIKELIHOOD = -8.0
UNFINISHED_PENALTY = 3.0
# Copied text is very likely, so a whole copy must cost more than likelihood can give it.
REPETITION_PENALTY = 6.0
RECENT_MESSAGES = 20

_PHRASE_WORDS = 3
_CHARACTERS_READ = 4000  # of each text in the conversation, from its end
# Chinese, Japanese and Thai put no spaces between words, so each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


class DefaultScore:
    """Built once for a conversation, and asked about each candidate."""

    def __init__(self, conversation: Conversation) -> None:
        recent = [message.message for message in conversation.chat_history[-RECENT_MESSAGES:]]
        texts = (conversation.memory, conversation.prompt, *recent)
        self._said = {phrase for text in texts for phrase in _phrases(text[-_CHARACTERS_READ:])}

    def __call__(self, text: str, *, finished: bool, logprobs: Sequence[float]) -> float:
        """Without logprobs, likelihood plays no part."""
        phrases = _phrases(text)
        if not phrases:
            return WORDLESS_SCORE if text.strip() else BLANK_SCORE
        likelihood = max(LOWEST_LIKELIHOOD, fmean(logprobs)) if logprobs else 0.0
        repeated_share = 1 - len(set(phrases) - self._said) / len(phrases)
        return (
            likelihood - REPETITION_PENALTY * repeated_share - UNFINISHED_PENALTY * (not finished)
        )


def _phrases(text: str) -> list[tuple[str, ...]]:
    """Every run of a few words. A shorter text is one phrase."""
    words = _WORD.findall(text.casefold())
    starts = range(max(1, len(words) - _PHRASE_WORDS + 1)) if words else ()
    return [tuple(words[start : start + _PHRASE_WORDS]) for start in starts]
