"""Gives each request an id, an answer even when it fails, one log line, and its metrics."""

import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paddock.api.exchange import CLIENT_LEFT, Exchange
from paddock.api.failures import as_paddock_error, error_response
from paddock.api.guards.access import OPEN_PATHS
from paddock.api.metrics import Metrics
from paddock.telemetry import get_logger, request_id

log = get_logger(__name__)

_ID_HEADERS = (b"x-request-id", b"x-typesafe-request-id")
_USABLE_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_POLLED_ROUTES = OPEN_PATHS | {"/metrics"}


class Reporting:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(_choose_id(scope))
        exchange.attach(scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                ids = [(name, exchange.id.encode()) for name in _ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        token = request_id.set(exchange.id)
        try:
            await self._app(scope, receive, send_with_id)
        except Exception as failure:
            response = error_response(scope, as_paddock_error(failure))
            if exchange.status is None:
                await response(scope, receive, send_with_id)
        finally:
            self._report(scope, exchange)
            request_id.reset(token)

    def _report(self, scope: Scope, exchange: Exchange) -> None:
        # The route's template and not the path, which a caller could fill with anything.
        route = scope["route"].path if "route" in scope else "unrouted"
        status = exchange.status or CLIENT_LEFT
        self._metrics.record(route, status, exchange)
        details = {
            "error": exchange.error,
            "model": exchange.model,
            "prompt_tokens": exchange.prompt_tokens,
            "cached_tokens": exchange.cached_tokens,
            "completion_tokens": exchange.completion_tokens,
            "decisions": exchange.decisions,
        }
        # An open page, and `paddock submit`, fetch theirs over and over.
        is_page_or_record = scope["path"].startswith("/ui") or route == "/models/{id}"
        is_watched = scope["method"] == "GET" and status < 400 and is_page_or_record
        write = log.debug if is_watched or route in _POLLED_ROUTES else log.info
        write(
            "request",
            method=scope["method"],
            route=route,
            status=status,
            seconds=round(exchange.seconds, 3),
            **{name: value for name, value in details.items() if value},
        )


def _choose_id(scope: Scope) -> str:
    """The caller's own id, if it is safe to put in a log and a header."""
    offered = Headers(scope=scope).get("x-request-id", "")
    return offered if _USABLE_ID.fullmatch(offered) else f"req_{secrets.token_hex(12)}"
