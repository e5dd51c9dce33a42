"""What the server mounts to have pages."""

from fastapi import APIRouter, Request, Response
from starlette.middleware import Middleware

from paddock.api.routing import RequestContext
from paddock.errors import RouteNotFoundError
from paddock.jobs.platform import Platform
from paddock.web.gate import HOME, PageGate, cookie_name
from paddock.web.pages import arena, cluster, models, playground
from paddock.web.sessions import SESSION_SECONDS, Sessions


class Pages:
    def __init__(self, platform: Platform, api_key: str | None) -> None:
        """A server that needs no key keeps no sessions."""
        self._sessions = Sessions(platform.db, platform.keys, api_key) if api_key else None
        self.gate = Middleware(PageGate, self._sessions)
        self.router = APIRouter(include_in_schema=False)
        for module in (arena, models, playground, cluster):
            self.router.include_router(module.router, prefix=HOME)
        self.router.post(f"{HOME}/session")(self._sign_in)
        self.router.delete(f"{HOME}/session")(self._sign_out)
        self.router.get(HOME + "/{path:path}")(_no_such_page)

    async def _sign_in(self, request: Request, context: RequestContext) -> Response:
        """The access guard has checked the key."""
        response = Response(status_code=204)
        if self._sessions and not hasattr(request.state, "signed_in"):
            await self._end_session(request)
            response.set_cookie(
                cookie_name(request),
                await self._sessions.open(context.caller),
                max_age=SESSION_SECONDS,
                httponly=True,
                samesite="lax",
                # A proxy may have ended TLS, so the browser's word on its own scheme is the best.
                secure=request.headers.get("origin", "").startswith("https://"),
            )
        return response

    async def _sign_out(self, request: Request) -> Response:
        await self._end_session(request)
        response = Response(status_code=204)
        response.delete_cookie(cookie_name(request))
        return response

    async def _end_session(self, request: Request) -> None:
        if self._sessions and (token := request.cookies.get(cookie_name(request))):
            await self._sessions.close(token)


async def _no_such_page() -> Response:
    raise RouteNotFoundError("There is no page at this address.")
