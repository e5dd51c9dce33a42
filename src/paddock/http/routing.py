"""What routes share: strict JSON bodies, and what is known about the request in hand."""

import codecs
import secrets
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Annotated, Any, cast

from fastapi import APIRouter, Depends, Query
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from paddock.errors import InvalidRequestError, UnsupportedBodyError
from paddock.fleet.deployment import Deployment
from paddock.fleet.fleet import DEFAULT_ALIAS, Fleet
from paddock.fleet.name_table import Exposure
from paddock.http.transcript import Transcript
from paddock.spec.base import parse_json
from paddock.spec.deployment import ModelKind
from paddock.spec.events import Finished
from paddock.spec.keys import Caller
from paddock.spec.records import MAX_PAGE_SIZE
from paddock.spec.submission import new_reply_id

CLIENT_LEFT = 499  # the status that logs give a request whose client did not wait for its end
OPEN_PATHS = frozenset({"/health", "/ready"})  # they need no key
STRANGER = Caller(user="stranger", role="client")  # who has shown no key that works
# No other site can make a browser send this header with a cookie, since CORS allows none.
PAGE_HEADER = "x-paddock-page"

Count = Annotated[int, Query(ge=0, lt=2**63)]
Limit = Annotated[int, Query(ge=0, le=MAX_PAGE_SIZE)]


@dataclass(slots=True)
class RequestState:
    """All of it may be logged but the transcript, which alone holds what was said."""

    id: str
    caller: Caller = STRANGER
    signed_in: bool = False  # the caller is known by a browser's session, and not by a key
    began: float = field(default_factory=time.monotonic)
    status: int | None = None
    error: str | None = None  # a PaddockError's code
    is_servers_fault: bool = False  # the error is the model's or the server's, and not the caller's
    model: str | None = None
    alias: str | None = None
    reply_id: str | None = None
    transcript: Transcript | None = None
    exposure: Exposure | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    decisions: int = 0
    first_token_seconds: float | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def seed(self) -> int | None:
        return self.transcript.seed if self.transcript else None

    def name_reply(self, prefix: str) -> str:
        self.reply_id = new_reply_id(prefix, self.model or "")
        return self.reply_id

    def hear(self, event: object) -> None:
        if self.transcript:
            self.transcript.hear(event)

    def count_flagged(self, choices: int) -> None:
        if self.transcript:
            self.transcript.flagged += choices

    def resolve(
        self,
        fleet: Fleet,
        model: str | None,
        *,
        kind: ModelKind | None = "chat",
        user: object = None,
        shows_text: bool = True,
        joins_canary: bool = True,
    ) -> Deployment:
        """`user` fixes the side in a canary. Without one, each request is a user of its own.

        `shows_text` is False for decisions, whose answers hold nothing that the model wrote.
        """
        id = fleet.identify(name := model or DEFAULT_ALIAS, self.caller, kind)
        if joins_canary and (split := fleet.split_of(name, id)):
            user = secrets.token_hex(16) if user in (None, "") else user
            self.exposure = Exposure.of(name, split, self.caller.user, str(user))
            id = split.candidate if self.exposure.is_candidate else id
        if shows_text:
            fleet.require_shown(id)
        deployment = fleet.resolve(id, kind=kind)
        self.model, self.alias = deployment.name, name if name in fleet.names.aliases else None
        return deployment

    def count(self, finished: Finished) -> None:
        self.prompt_tokens += finished.prompt_tokens
        self.cached_tokens += finished.cached_tokens
        self.completion_tokens += finished.completion_tokens
        self.reasoning_tokens += finished.reasoning_tokens
        if self.first_token_seconds is None:
            self.first_token_seconds = finished.first_token_seconds


def state_of(scope: Scope) -> RequestState:
    return cast(RequestState, scope["paddock.state"])


async def _state(request: Request) -> RequestState:
    return state_of(request.scope)


async def _caller(request: Request) -> Caller:
    return state_of(request.scope).caller


# A route gets these by naming them as the type of a parameter.
CurrentState = Annotated[RequestState, Depends(_state)]
CurrentCaller = Annotated[Caller, Depends(_caller)]


def json_router(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], route_class=_JsonRoute)


class _JsonRoute(APIRoute):
    """Reads the body as JSON whatever its Content-Type says, since `curl -d` says otherwise."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            headers = MutableHeaders(scope=request.scope)
            if headers.get("content-type", "").lower().startswith("multipart/"):
                raise UnsupportedBodyError("Images and files are not supported. Send JSON alone.")
            headers["content-type"] = "application/json"
            body = await request.body()
            needs_body = self.body_field is not None and self.body_field.field_info.is_required()
            return await handle(_ParsedRequest(request, body) if body or needs_body else request)

        return handle_json


class _ParsedRequest(Request):
    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._body = body
        try:
            self._json = parse_json(body.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise InvalidRequestError(f"The request body is not usable JSON: {error}.") from error
