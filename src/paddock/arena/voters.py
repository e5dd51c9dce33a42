"""Who is voting, and how often they may."""

import hashlib

from paddock.errors import RateLimitError
from paddock.fleet.windows import Windows
from paddock.spec.people import Caller


def voter_of(caller: Caller, user_id: str | None) -> str:
    """A pseudonym. An app's ids are often addresses, and two apps may use the same ones."""
    return hashlib.sha256(ascii((caller.user, user_id)).encode()).hexdigest()[:20]


class Allowance:
    """So many of something a minute, for each voter."""

    def __init__(self, per_minute: int, things: str) -> None:
        self._per_minute = per_minute
        self._windows = Windows()
        self._things = things

    def spend(self, voter: str) -> None:
        if seconds := self._windows.take(voter, self._per_minute):
            error = RateLimitError(
                f"One voter may have {self._per_minute} {self._things} a minute. Try again in "
                f"{seconds} s. An app should give each of its people a `user_id`."
            )
            error.retry_seconds = seconds
            raise error
