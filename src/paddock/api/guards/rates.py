"""Holds each key to its limits, so that one caller cannot fill a model's queue."""

from collections import Counter

from starlette.types import ASGIApp, Receive, Scope, Send

from paddock.api.guards.access import caller_of
from paddock.errors import RateLimitError
from paddock.fleet.windows import Windows


class Rates:
    """Goes inside `Access`. Each server counts for itself."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._windows = Windows()
        self._in_progress: Counter[str | None] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = caller_of(scope)
        key = caller.key_id
        if caller.max_concurrent and self._in_progress[key] >= caller.max_concurrent:
            raise RateLimitError(
                f"This key may have {caller.max_concurrent} requests in progress. "
                "Wait for one to end."
            )
        if key and caller.requests_per_minute:
            self._count(key, caller.requests_per_minute)
        self._in_progress[key] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_progress[key] -= 1

    def _count(self, key: str, per_minute: int) -> None:
        if seconds := self._windows.take(key, per_minute):
            error = RateLimitError(
                f"This key may send {per_minute} requests a minute. Try again in {seconds} s."
            )
            error.retry_seconds = seconds
            raise error
