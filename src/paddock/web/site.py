"""What the server mounts to have pages."""

from fastapi import APIRouter, Request, Response
from starlette.middleware import Middleware

from paddock.api.routing import RequestContext
from paddock.errors import RouteNotFoundError
from paddock.web.gate import HOME, PageGate, cookie_name
from paddock.web.pages import arena, cluster, models, playground
from paddock.web.sessions import SESSION_SECONDS, Sessions


class Pages:
    def __init__(self) -> None:
        self._sessions = Sessions()
        self.gate = Middleware(PageGate, self._sessions)
        self.router = APIRouter(include_in_schema=False)
        for module in (arena, models, playground, cluster):
            self.router.include_router(module.router, prefix=HOME)
        self.router.post(f"{HOME}/session")(self._sign_in)
        self.router.delete(f"{HOME}/session")(self._sign_out)
        self.router.get(HOME + "/{path:path}")(_no_such_page)

    async def _sign_in(self, request: Request, context: RequestContext) -> Response:
        """The access guard has checked the key. A server that needs none keeps no sessions."""
        response = Response(status_code=204)
        if context.options.api_key is not None and not hasattr(request.state, "signed_in"):
            self._sessions.close(request.cookies.get(cookie_name(request), ""))
            key = request.headers["authorization"].partition(" ")[2].strip(" ")
            response.set_cookie(
                cookie_name(request),
                self._sessions.open(key),
                max_age=SESSION_SECONDS,
                httponly=True,
                samesite="lax",
                # A proxy may have ended TLS, so the browser's word on its own scheme is the best.
                secure=request.headers.get("origin", "").startswith("https://"),
            )
        return response

    async def _sign_out(self, request: Request) -> Response:
        self._sessions.close(request.cookies.get(cookie_name(request), ""))
        response = Response(status_code=204)
        response.delete_cookie(cookie_name(request))
        return response


async def _no_such_page() -> Response:
    raise RouteNotFoundError("There is no page at this address.")
