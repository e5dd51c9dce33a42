"""Scores by token id, as the records that callers read."""

from paddock.spec.events import Alternative, TokenLogprob
from paddock.spec.tokens import ScoredToken
from paddock.text.tokenizer import Tokenizer

LOGPROBS_PER_EVENT = 256  # keeps every event small, however long the text


def describe(token: ScoredToken, tokenizer: Tokenizer) -> TokenLogprob:
    top = []
    for token_id, logprob in token.top:
        other = tokenizer.token_bytes(token_id)
        top.append(Alternative(token=_spelling(other), raw=tuple(other), logprob=logprob))
    raw = tokenizer.token_bytes(token.id)
    return TokenLogprob(token=_spelling(raw), raw=tuple(raw), logprob=token.logprob, top=tuple(top))


def _spelling(raw: bytes) -> str:
    """Part of a character is written as OpenAI writes it, so that no two tokens read alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
