"""Server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from paddock.api.failures import as_paddock_error, error_body

_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)


def may_stream(events: str) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`, where `stream` turns its JSON into these events."""
    return {
        200: {
            "description": f"With `stream`: {events}, and then `[DONE]` or an `ErrorBody`",
            "content": {"text/event-stream": {}},
        }
    }


def event(data: Any) -> bytes:
    return b"data: %b\n\n" % to_json(data)


class EventStream(Response):
    """Sends no header before the first chunk is ready, so that a refusal keeps its own status.

    A later failure can no longer change the status, and ends the stream with an error event.
    """

    def __init__(self, chunks: AsyncGenerator[bytes, None]) -> None:
        super().__init__()
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            try:
                async for chunk in chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except Exception as failure:
                last = event(error_body(scope, as_paddock_error(failure)))
        await send({"type": "http.response.body", "body": last})
