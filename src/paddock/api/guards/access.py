"""Decides who may call. It runs before routing, so a new route is closed by default."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from paddock.db.keys import Keys
from paddock.errors import ForbiddenError, UnauthorizedError
from paddock.spec.people import OPERATOR, Caller

OPEN_PATHS = frozenset({"/health", "/ready"})
_CALLER = "paddock.caller"
_STRANGER = Caller(user="stranger", role="client")  # on an open path


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope[_CALLER]
    return caller


def vouch_for(scope: Scope, caller: Caller) -> None:
    """For a gate that knows the caller by other means than a key."""
    scope[_CALLER] = caller


class Access:
    """Without the operator's key, the server is this machine's alone and everyone is its admin."""

    def __init__(self, app: ASGIApp, api_key: str | None, keys: Keys) -> None:
        self._app = app
        self._key_digest = None if api_key is None else _digest(api_key.encode())
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _CALLER not in scope:
            scope[_CALLER] = self._identify(scope)
        await self._app(scope, receive, send)

    def _identify(self, scope: Scope) -> Caller:
        headers = Headers(scope=scope)
        if self._key_digest is None:
            _require_local_caller(headers)
            return OPERATOR
        if scope["path"] in OPEN_PATHS:
            return _STRANGER
        key = _bearer_key(headers)
        if hmac.compare_digest(_digest(key), self._key_digest):
            return OPERATOR
        if (caller := self._keys.identify(key)) is None:
            raise UnauthorizedError(
                "The API key is wrong, or has been revoked. Use the one in the server's "
                "--api-key-file, or one from `paddock keys create`."
            )
        return caller


def _bearer_key(headers: Headers) -> bytes:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise UnauthorizedError(
            "This server needs an API key. Send it as `Authorization: Bearer KEY`, "
            "or set PADDOCK_API_KEY for Paddock's own commands."
        )
    return key.strip(" ").encode("latin-1")


def _digest(key: bytes) -> bytes:
    """Digests are all one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()


def _require_local_caller(headers: Headers) -> None:
    """A web page can reach loopback: by a name that it rebinds, or by a cross-site request."""
    host = headers.get("host", "").lower()
    if not _names_loopback(host):
        raise ForbiddenError(
            "Without an API key this server answers only as localhost or a loopback address. "
            "Start it with --api-key-file to use another host name."
        )
    if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
        raise ForbiddenError(
            "Without an API key this server refuses requests from other web pages. "
            "Start it with --api-key-file to allow them."
        )


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
