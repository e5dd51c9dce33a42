"""The responses that are not plain JSON answers: failures, in one shape, and event streams."""

import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from paddock.errors import (
    BusyError,
    InvalidRequestError,
    MethodNotAllowedError,
    PaddockError,
    RouteNotFoundError,
    UnauthorizedError,
    UnavailableError,
)
from paddock.http.routing import PAGE_HEADER, state_of
from paddock.http.wording import for_a_page
from paddock.spec.base import describe_problems
from paddock.telemetry import get_logger

log = get_logger(__name__)

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_OPENAI_ROUTES = re.compile(r"/((chat/)?completions|responses|models|moderations|embeddings)")
_ANTHROPIC_ROUTES = "/v1/messages"
# Their makers answer a bad body with 400, where Paddock's own routes and TypeSafe's use 422.
_BORROWED_ROUTES = re.compile(r"/v1/(?!systemone)|/(de)?tokenize|(/v2)?/rerank")


class ErrorFields(BaseModel):
    code: str = Field(description="For programs, such as `model_not_found` or `busy`")
    message: str = Field(description="For people: the cause and the remedy")
    param: str | None = Field(description="The request's field that is at fault, if one is")
    request_id: str
    type: str | None = Field(
        default=None, description="OpenAI's or Anthropic's error type, on /v1 routes"
    )


class ErrorBody(BaseModel):
    error: ErrorFields
    type: str | None = Field(default=None, description="`error`, on Anthropic's routes")
    request_id: str | None = Field(default=None, description="On Anthropic's routes")


_RETRY_AFTER = {"description": "Seconds, where waiting may help", "schema": {"type": "integer"}}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    statuses: {"model": ErrorBody, "description": text, "headers": {"Retry-After": _RETRY_AFTER}}
    for statuses, text in {
        "4XX": "The request is refused",
        "5XX": "The server, or the model, cannot answer",
    }.items()
}


def as_paddock_error(error: Exception) -> PaddockError:
    """Anything else is a bug, whose details are for the log and not for the caller."""
    if isinstance(error, PaddockError):
        return error
    log.error("unexpected failure", exc_info=error)
    return PaddockError("The server failed unexpectedly. Its log has the cause, by request id.")


def error_body(scope: Scope, error: PaddockError) -> dict[str, Any]:
    """The error as it is sent. Also notes its code for the request's log line."""
    state = state_of(scope)
    state.error = error.code
    state.is_servers_fault = error.status >= 500 or type(error) is BusyError
    fields = error.to_wire() | {"request_id": state.id}
    if PAGE_HEADER in Headers(scope=scope):
        fields["message"] = for_a_page(error.message)
    if scope["path"].startswith(_ANTHROPIC_ROUTES):
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        fields["type"] = _ANTHROPIC_TYPES.get(error.status, usual)
        return {"type": "error", "error": fields, "request_id": state.id}
    if scope["path"].startswith("/v1/"):
        usual = "server_error" if error.status >= 500 else "invalid_request_error"
        fields["type"] = _OPENAI_TYPES.get(error.status, usual)
    return {"error": fields}


def error_response(
    scope: Scope,
    error: PaddockError,
    *,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    return JSONResponse(error_body(scope, error), status or error.status, headers or _advice(error))


def _advice(error: PaddockError) -> dict[str, str]:
    if isinstance(error, BusyError):
        return {"retry-after": str(error.retry_seconds)}
    if isinstance(error, UnavailableError):
        return {"retry-after": "2"}
    return {"www-authenticate": "Bearer"} if isinstance(error, UnauthorizedError) else {}


async def on_invalid_body(request: Request, failure: RequestValidationError) -> Response:
    # Every location begins with "body" or "query", which tells the caller nothing.
    problems = [problem | {"loc": problem["loc"][1:]} for problem in failure.errors()]
    message, param = describe_problems(problems)
    status = 400 if _BORROWED_ROUTES.match(request.scope["path"]) else 422
    return error_response(request.scope, InvalidRequestError(message, param=param), status=status)


async def on_routing_error(request: Request, failure: HTTPException) -> Response:
    error: PaddockError
    if failure.status_code == RouteNotFoundError.status:
        error = RouteNotFoundError(f"There is no such route. {_remedy(request.scope['path'])}")
    elif failure.status_code == MethodNotAllowedError.status:
        error = MethodNotAllowedError(f"This route does not take {request.method}.")
    else:
        error = InvalidRequestError(failure.detail)
    return error_response(request.scope, error, status=failure.status_code, headers=failure.headers)


def _remedy(path: str) -> str:
    """For the usual mistakes in setting up a client."""
    if path.startswith("/v1/v1/"):
        return "This client adds /v1 by itself, so leave that out of its base URL."
    if _OPENAI_ROUTES.fullmatch(path):
        return "An OpenAI client's base URL must end in /v1."
    if path.startswith(("/models/", "/feedback/")):
        return "A submission goes by its id here, which has no slash. /openapi.json has the routes."
    return "/openapi.json lists them."


_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)


def may_stream(events: str, last: str = "`[DONE]`") -> dict[int | str, dict[str, Any]]:
    """A route's `responses`, where `stream` turns its JSON into these events."""
    return {
        200: {
            "description": f"With `stream`: {events}, and then {last} or an `ErrorBody`",
            "content": {"text/event-stream": {}},
        }
    }


DONE = b"data: [DONE]\n\n"


def event(data: Any) -> bytes:
    return b"data: %b\n\n" % to_json(data)


def typed_event(data: Mapping[str, Any]) -> bytes:
    """For the protocols whose events are named, by their `type`."""
    return b"event: %b\n%b" % (data["type"].encode(), event(data))


class EventStream(Response):
    """Sends no header before the first chunk is ready, so that a refusal keeps its own status.

    A later failure can no longer change the status, and ends the stream with an error event.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, None],
        on_failure: Callable[[dict[str, Any]], bytes] = event,
        *,
        headers: Sequence[tuple[bytes, bytes]] = (),
    ) -> None:
        super().__init__()
        self._sent_headers = (*_HEADERS, *headers)
        self._on_failure = on_failure
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            await send(
                {"type": "http.response.start", "status": 200, "headers": self._sent_headers}
            )
            await send({"type": "http.response.body", "body": first, "more_body": True})
            try:
                async for chunk in chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except Exception as failure:
                last = self._on_failure(error_body(scope, as_paddock_error(failure)))
        await send({"type": "http.response.body", "body": last})
