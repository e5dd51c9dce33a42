"""Reads a request's whole body, within limits, before any route sees it."""

import gzip
import io
import sys
import zlib

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paddock.errors import BodyTooLargeError, BusyError, InvalidRequestError, UnsupportedBodyError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class BoundedBody:
    """A request takes a queue slot only after this, so a slow sender never holds one."""

    def __init__(self, app: ASGIApp, max_bytes: int, max_held_bytes: int) -> None:
        self._app = app
        self._max_bytes = max_bytes
        self._free_bytes = max_held_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self._check_size(int(headers.get("content-length", 0)))
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._check_size(size)
            if size - held > self._free_bytes:
                raise BusyError("The server holds too many request bodies. Try again shortly.")
            self._free_bytes -= size - held
            held = size

        try:
            received = bytearray()
            more = True
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return
                received += message["body"]
                hold(len(received))
                more = message["more_body"]
            body = _decompress(received, headers.get("content-encoding", ""), self._max_bytes + 1)
            received.clear()
            hold(len(body))
            await self._app(scope, _replay(body, receive), send)
        finally:
            self._free_bytes += held

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise BodyTooLargeError(
                f"The request body is past the limit of {self._max_bytes:,} bytes, "
                "which also applies after decompression. Send less in one request."
            )


def _decompress(data: bytearray, encoding: str, max_bytes: int) -> bytes:
    """Stops after `max_bytes` of output, however much more there is."""
    try:
        match encoding.strip().lower():
            case "" | "identity":
                return bytes(data)
            case "gzip":
                with gzip.open(io.BytesIO(data)) as members:
                    return members.read(max_bytes)
            case "zstd":
                with zstd.open(io.BytesIO(data)) as frames:
                    return frames.read(max_bytes)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise InvalidRequestError(f"The request body is not valid {encoding} data.") from error
    raise UnsupportedBodyError("The body's Content-Encoding must be gzip, zstd or none.")


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replayed() -> Message:
        return unread.pop() if unread else await receive()

    return replayed
