"""Who is voting, and how often they may."""

import hashlib
import math
import time

from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter

from paddock.errors import RateLimitError
from paddock.spec.people import Caller


def voter_of(caller: Caller, user_id: str | None) -> str:
    """A pseudonym. An app's ids are often addresses, and two apps may use the same ones."""
    return hashlib.sha256(ascii((caller.user, user_id)).encode()).hexdigest()[:20]


class Allowance:
    """So many of something a minute, for each voter. Each server counts for itself."""

    def __init__(self, per_minute: int, things: str) -> None:
        self._rate = RateLimitItemPerMinute(per_minute)
        self._limiter = MovingWindowRateLimiter(MemoryStorage())
        self._things = things

    def spend(self, voter: str) -> None:
        if not self._limiter.hit(self._rate, voter):
            wait = self._limiter.get_window_stats(self._rate, voter).reset_time - time.time()
            seconds = max(math.ceil(wait), 1)
            error = RateLimitError(
                f"One voter may have {self._rate.amount} {self._things} a minute. Try again in "
                f"{seconds} s. An app should give each of its people a `user_id`."
            )
            error.retry_seconds = seconds
            raise error
