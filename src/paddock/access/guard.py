"""Decides who may call, and how often. It runs before routing, so a new route is closed."""

import hashlib
import hmac
import math
import re
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from paddock.access.keys import Keys
from paddock.errors import ForbiddenError, RateLimitError, UnauthorizedError
from paddock.http.routing import OPEN_PATHS, STRANGER, state_of
from paddock.spec.hosts import is_loopback
from paddock.spec.keys import OPERATOR, Caller

# A page that --cors-origin lets in to a server with no key may use models, and may not manage them.
_GUEST = Caller(user=OPERATOR.user, role="client")
# A key that is limited to aliases may use these, each of which checks the model that is named.
_FOR_LIMITED_KEYS = re.compile(
    r"/(v1/(?!moderations).*|decide(/shared)?|(de)?tokenize|(v2/)?rerank|models/.+/chat|feedback/.+|usage)"
)
_PROXY_HEADER = re.compile(r"via|.*forwarded.*|.*(real|client|connecting)-ip|x-original-.*")


class RateLimiter:
    """Counts what each caller has done in the last minute. Each server counts for itself.

    The `limits` library's memory store would go through every caller a hundred times a second.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.turns: OrderedDict[str, deque[float]] = OrderedDict()  # the longest quiet first
        self._clock = clock

    def spend(self, who: str, per_minute: int, rule: str, advice: str = "") -> None:
        now = self._clock()
        while self.turns and next(iter(self.turns.values()))[-1] <= now - 60:
            self.turns.popitem(last=False)
        turns = self.turns.setdefault(who, deque())
        while turns and turns[0] <= now - 60:
            turns.popleft()
        if len(turns) >= per_minute:
            seconds = max(math.ceil(turns[0] + 60 - now), 1)
            error = RateLimitError(f"{rule} Try again in {seconds} s. {advice}".strip())
            error.retry_seconds = seconds
            raise error
        turns.append(now)
        self.turns.move_to_end(who)


class AccessGuard:
    """Without the operator's key, the server is this machine's alone and everyone is its admin."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, keys: Keys, origins: Collection[str]
    ) -> None:
        self._app = app
        self._key_digest = None if api_key is None else _digest(api_key.encode())
        self._keys = keys
        self._origins = origins
        self._rates = RateLimiter()
        self._in_progress: Counter[str | None] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = state_of(scope)
        caller = state.caller = state.caller if state.signed_in else self._identify(scope)
        key = caller.key_id
        if caller.aliases and not _FOR_LIMITED_KEYS.fullmatch(scope["path"]):
            raise ForbiddenError(
                f"This key may only ask these aliases: {', '.join(caller.aliases)}. "
                "Ask the server's operator for another."
            )
        # So that one caller cannot fill a model's queue.
        if caller.max_concurrent and self._in_progress[key] >= caller.max_concurrent:
            raise RateLimitError(
                f"This key may have {caller.max_concurrent} requests in progress. "
                "Wait for one to end."
            )
        if key and (most := caller.requests_per_minute):
            self._rates.spend(key, most, f"This key may send {most} requests a minute.")
        self._in_progress[key] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_progress[key] -= 1

    def _identify(self, scope: Scope) -> Caller:
        headers = Headers(scope=scope)
        is_open = scope["path"] in OPEN_PATHS
        if self._key_digest is None:
            is_guest = headers.get("origin") in self._origins
            _require_local_caller(headers, is_guest=is_guest)
            if not _is_forwarded(scope, headers):
                return _GUEST if is_guest else OPERATOR
            if is_open:
                return STRANGER
            raise ForbiddenError(
                "This request came through a proxy, and without an API key every caller is an "
                "admin. Start the server with --api-key-file."
            )
        if not is_open:
            return self._holder_of(_bearer_key(headers), self._key_digest)
        try:  # a probe should not use up a key's rate, or be refused for it
            caller = self._holder_of(_bearer_key(headers), self._key_digest)
            return STRANGER if caller.aliases else Caller(user=caller.user, role=caller.role)
        except UnauthorizedError:
            return STRANGER

    def _holder_of(self, key: bytes, operators_digest: bytes) -> Caller:
        if hmac.compare_digest(_digest(key), operators_digest):
            return OPERATOR
        if (caller := self._keys.identify(key)) is None:
            raise UnauthorizedError(
                "The API key is wrong, or has been revoked. Use the one in the server's "
                "--api-key-file, or one from `paddock keys create`."
            )
        return caller


def _bearer_key(headers: Headers) -> bytes:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if not scheme and "x-api-key" in headers:  # as Anthropic's clients send it
        scheme, key = "bearer", headers["x-api-key"]
    if scheme.lower() != "bearer":
        raise UnauthorizedError(
            "This server needs an API key. Send it as `Authorization: Bearer KEY`, "
            "or set PADDOCK_API_KEY for Paddock's own commands."
        )
    return key.strip(" ").encode("latin-1")


def _digest(key: bytes) -> bytes:
    """Digests are all one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()


def _require_local_caller(headers: Headers, *, is_guest: bool) -> None:
    """A web page can reach loopback: by a name that it rebinds, or by a cross-site request."""
    host = headers.get("host", "").lower()
    if not _names_loopback(host):
        raise ForbiddenError(
            "Without an API key this server answers only as localhost or a loopback address. "
            "Start it with --api-key-file to use another host name."
        )
    if not is_guest and headers.get("origin", f"http://{host}").lower() != f"http://{host}":
        raise ForbiddenError(
            "Without an API key this server refuses requests from other web pages. "
            "Start it with --cors-origin to allow one."
        )


def _is_forwarded(scope: Scope, headers: Headers) -> bool:
    """With its defaults, nginx adds no header, but it speaks HTTP/1.0, as no client does today."""
    return scope["http_version"] == "1.0" or any(map(_PROXY_HEADER.fullmatch, headers))


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
