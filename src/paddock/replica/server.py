"""Serves a backend over the replica protocol."""

import asyncio
import hmac
import itertools
import json
import math
import secrets
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import unquote

import h11
from pydantic import TypeAdapter, ValidationError

from paddock.backends.protocol import Backend
from paddock.concurrency import race
from paddock.errors import InvalidRequestError, PaddockError, UnauthorizedError, UnavailableError
from paddock.replica import wire
from paddock.replica.step_watch import StepWatch
from paddock.replica.wire import Connection, Tag
from paddock.spec.events import ends_call
from paddock.spec.requests import AnyRequest, Request
from paddock.telemetry import get_logger, request_id

_LINGER_SECONDS = 1.0
_REQUEST: TypeAdapter[Request[Any]] = TypeAdapter(AnyRequest)

log = get_logger(__name__)


class ReplicaServer:
    """Give `handle` to `asyncio.start_unix_server` or `asyncio.start_server`."""

    def __init__(
        self,
        backend: Backend,
        secret: str,
        hang_seconds: float = math.inf,
        *,
        head_seconds: float = 30.0,  # for a caller to show the secret
        max_message_bytes: int = wire.MAX_MESSAGE_BYTES,
    ) -> None:
        self._backend = backend
        self._secret = secret
        self._steps = StepWatch(hang_seconds)
        self._head_seconds = head_seconds
        self._max_message_bytes = max_message_bytes
        self._id, self._serials = secrets.token_hex(8), itertools.count()
        self._connections: set[Connection] = set()

    async def is_hung(self) -> bool:
        return self._steps.overrun(await self._backend.status()) is not None

    async def drain(self, listener: asyncio.Server) -> None:
        """Take no more calls, and wait for those in flight, if they can still finish."""
        listener.close()
        while self._connections and not await self.is_hung():
            await asyncio.sleep(0.1)

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(h11.Connection(h11.SERVER), reader, writer)
        self._connections.add(connection)
        try:
            with suppress(OSError, EOFError):  # the caller left, or never said what it wants
                await self._serve(connection)
        finally:
            connection.close()
            self._connections.remove(connection)

    async def _serve(self, connection: Connection) -> None:
        async with asyncio.timeout(self._head_seconds):
            head = await connection.read_head()
        if not isinstance(head, h11.Request):
            return
        if head.target == b"/health":  # for Kubernetes' probes, which have no secret
            await connection.send(_response_head(503 if await self.is_hung() else 200))
            return
        try:
            body = await self._read_body(connection, head)
        except PaddockError as refusal:
            await connection.send(_response_head(refusal.status))
            await self._send(connection, b"error", _encode_error(refusal))
            # Closing on a body that is still coming would reset the connection, and lose this.
            async with asyncio.timeout(_LINGER_SECONDS):
                await connection.wait_for_hangup()
            return
        await connection.send(_response_head(200))
        await race(self._answer(connection, body), connection.wait_for_hangup())

    async def _read_body(self, connection: Connection, head: h11.Request) -> bytes:
        """Only once the head has shown that its caller knows the secret."""
        headers = dict(head.headers)
        offered = headers.get(b"authorization", b"")
        digest = offered.removeprefix(b"Paddock ").partition(b".")[0]
        if not hmac.compare_digest(offered, wire.authorization(self._secret, digest)):
            raise UnauthorizedError("The replica's secret is different.")
        if (path := head.target.decode()) != wire.PATH:
            raise UnavailableError(
                f"The replica speaks {wire.PATH} and the server {path}. "
                "Install the same version of Paddock for both, and restart the server."
            )
        body = await connection.read_line(self._max_message_bytes)
        is_whole = isinstance(await connection.read_part(), h11.EndOfMessage)
        if not is_whole or wire.digest_of(body) != digest:
            raise UnauthorizedError("The request was changed on its way to the replica.")
        request_id.set(unquote(headers.get(b"x-request-id", b"")) or None)
        return body

    async def _answer(self, connection: Connection, body: bytes) -> None:
        try:
            result = await self._run(connection, _parse(body)) if body else b""
            await self._finish(connection, b"event", result)
        except PaddockError as error:
            await self._finish(connection, b"error", _encode_error(error))
        except Exception as error:
            if not connection.closed:  # or else the caller left while an event was being sent
                log.exception("request failed")
                cause = f"The replica failed with {type(error).__name__}."
                failure = PaddockError(f"{cause} The server's log has the details.")
                await self._finish(connection, b"error", _encode_error(failure))

    async def _run(self, connection: Connection, request: Request[Any]) -> bytes:
        """Send the call's events, and return the last one unsent."""
        async with aclosing(self._backend.call(request)) as events:
            async for event in events:
                if ends_call(event):
                    return wire.encode(event)
                await self._send(connection, b"event", wire.encode(event))
        raise PaddockError("The backend ended its answer without finishing it.")

    async def _finish(self, connection: Connection, tag: Tag, message: bytes) -> None:
        # The report goes first, so whoever sees a request end also sees the memory that it freed.
        status = await self._backend.status()
        report = wire.Report(replica=self._id, serial=next(self._serials), status=status)
        await self._send(connection, b"report", wire.encode(report))
        await self._send(connection, tag, message)

    async def _send(self, connection: Connection, tag: Tag, message: bytes) -> None:
        wire.check_size(len(message), self._max_message_bytes)
        await connection.send(b"%b %b\n" % (tag, message))


def _response_head(status: int) -> bytes:
    """The body ends with the connection, so an event needs no framing but its newline."""
    head = b"HTTP/1.1 %d \r\ncontent-type: %b\r\nconnection: close\r\n\r\n"
    return head % (status, wire.CONTENT_TYPE)


def _encode_error(error: PaddockError) -> bytes:
    return json.dumps(error.to_wire()).encode()


def _parse(body: bytes) -> Request[Any]:
    try:
        return _REQUEST.validate_json(body)
    except ValidationError as error:
        cause = error.errors(include_input=False)[0]["msg"]
        raise InvalidRequestError(f"The replica could not read the request: {cause}.") from None
