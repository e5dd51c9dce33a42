"""Stands before the API's access guard, and lets a browser's session speak for its key."""

import re
from pathlib import Path
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from paddock.api.exchange import Exchange
from paddock.api.guards.access import vouch_for
from paddock.errors import PaddockError, UnauthorizedError
from paddock.web.assets import Assets
from paddock.web.rendering import render
from paddock.web.sessions import Sessions

HOME = "/ui"
SIGN_IN = "/ui/sign-in"
STATIC = "/ui/static/"
# No other site can make a browser send this header, since the server allows no CORS.
PAGE_HEADER = "x-paddock-page"

_OWN_PAGE = re.compile(r"/ui(?:[/?][!-~]*)?")


def cookie_name(request: Request) -> str:
    """Cookies ignore ports, so two servers on one host need different names."""
    return f"paddock_session_{(request.scope.get('server') or ('', 0))[1]}"


class PageGate:
    def __init__(self, app: ASGIApp, sessions: Sessions | None) -> None:
        self._app = app
        self._sessions = sessions
        self._assets = Assets(Path(__file__).with_name("static"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope), scope["path"]
        is_read = request.method in ("GET", "HEAD")
        is_page = is_read and f"{path}/".startswith(f"{HOME}/")
        if is_read and (response := self._open_to_all(request, path)):
            await response(scope, receive, send)
            return
        try:
            # Showing a page changes nothing, so a link from elsewhere may do it.
            if is_page or _is_sent_by_own_page(request):
                await self._recognize(request)
            await self._app(scope, receive, send)
        except PaddockError as error:
            if not is_page:
                raise
            await _explain(request, error)(scope, receive, send)

    def _open_to_all(self, request: Request, path: str) -> Response | None:
        if path in ("/", f"{HOME}/"):
            return RedirectResponse(HOME, 303)
        if path == SIGN_IN:
            asked = request.query_params.get("next", "")
            return render(
                request, "sign_in", None, next=asked if _OWN_PAGE.fullmatch(asked) else HOME
            )
        if path.startswith(STATIC):
            return self._assets.response(path.removeprefix(STATIC), request.headers)
        return None

    async def _recognize(self, request: Request) -> None:
        token = request.cookies.get(cookie_name(request))
        if not (self._sessions and token) or "authorization" in request.headers:
            return
        if caller := await self._sessions.caller_of(token):
            vouch_for(request.scope, caller)
            request.state.signed_in = True


def _is_sent_by_own_page(request: Request) -> bool:
    site = request.headers.get("sec-fetch-site", "same-origin")
    return PAGE_HEADER in request.headers and site == "same-origin"


def _explain(request: Request, error: PaddockError) -> Response:
    Exchange.of(request.scope).error = error.code
    if isinstance(error, UnauthorizedError):
        wanted = request.scope["path"] + f"?{request.query_params}".removesuffix("?")
        return RedirectResponse(f"{SIGN_IN}?{urlencode({'next': wanted})}", 303)
    return render(request, "error", None, error.status, error=error)
