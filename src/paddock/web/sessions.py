"""Signed-in browsers. A session stands for a key, so revoking the key ends it."""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

SESSION_SECONDS = 14 * 24 * 3600
MAX_SESSIONS = 20_000
MAX_SESSIONS_PER_KEY = 2000  # so that one key cannot sign the others out


@dataclass(frozen=True, slots=True)
class _Session:
    key: str = field(repr=False)
    expires: float


class Sessions:
    """Kept in memory alone, so that no key is ever stored. A restart signs everyone out."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._by_digest: dict[bytes, _Session] = {}  # the oldest first

    def open(self, key: str) -> str:
        """Takes a key that has been accepted, and returns the token for the cookie."""
        own = [d for d, other in self._by_digest.items() if other.key == key]
        if len(own) >= MAX_SESSIONS_PER_KEY:
            del self._by_digest[own[0]]
        elif len(self._by_digest) >= MAX_SESSIONS:
            del self._by_digest[next(iter(self._by_digest))]
        token = secrets.token_urlsafe(32)
        self._by_digest[_digest(token)] = _Session(key, self._clock() + SESSION_SECONDS)
        return token

    def key_of(self, token: str) -> str | None:
        session = self._by_digest.get(_digest(token))
        return session.key if session and self._clock() < session.expires else None

    def close(self, token: str) -> None:
        self._by_digest.pop(_digest(token), None)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
