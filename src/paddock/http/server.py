"""uvicorn, made to stop on request and to drop clients that stop sending or stop reading."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from paddock.telemetry import get_logger

log = get_logger(__name__)

MIN_BYTES_PER_SECOND = 1024  # so that a byte now and then does not count as progress
# Longer than clients and proxies keep idle connections, so that they never reuse a closed one.
IDLE_SECONDS = 75
MAX_HEADER_BYTES = 64 * 1024


@dataclass(frozen=True)
class HttpLimits:
    max_body_bytes: int = 4 << 20  # as sent, and after decompression
    max_held_body_bytes: int = 256 << 20  # of all requests in progress together
    stall_seconds: float = 30.0  # how long a client may keep the server waiting


class Server(uvicorn.Server):
    """The caller binds the socket, awaits `serve(sockets=...)` and calls `stop`."""

    def __init__(self, app: ASGIApp, limits: HttpLimits) -> None:
        protocol = partial(_StallAwareProtocol, stall_seconds=limits.stall_seconds)
        config = uvicorn.Config(
            app,
            http=cast(Any, protocol),  # uvicorn only calls it, but asks for a class
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        )
        super().__init__(config)
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = True
        self._stopping.set()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second. Once is enough to renew the Date header."""
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), 1)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to the process, which also has replicas to stop


class _StallAwareProtocol(H11Protocol):
    """It sits below ASGI, which never hears of unfinished headers and cannot close a connection."""

    def __init__(self, *args: Any, stall_seconds: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stall_seconds = stall_seconds
        self._sending_timer: asyncio.TimerHandle | None = None
        self._reading_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # asyncio leaves Nagle's algorithm on for some listening sockets; it would delay tokens.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport.set_write_buffer_limits(0)  # hear of any byte that the kernel will not take
        self._time_sending()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        _cancel(self._sending_timer)
        _cancel(self._reading_timer)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_sending(earned_seconds=len(data) / MIN_BYTES_PER_SECOND)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._time_sending()  # a pipelined request may have begun

    def pause_writing(self) -> None:
        super().pause_writing()
        self._time_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._reading_timer)

    def _time_sending(self, earned_seconds: float = 0.0) -> None:
        running, self._sending_timer = self._sending_timer, None
        _cancel(running)
        owes_bytes = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        between_requests = self.timeout_keep_alive_task is not None  # uvicorn times that itself
        if owes_bytes and not between_requests and not self.transport.is_closing():
            deadline = self.loop.time() + self._stall_seconds
            if running:
                deadline = min(deadline, running.when() + earned_seconds)
            self._sending_timer = self.loop.call_at(deadline, self._drop, "sending")

    def _time_reading(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._reading_timer = self.loop.call_later(self._stall_seconds, self._check_reading, unsent)

    def _check_reading(self, unsent_before: int) -> None:
        taken = unsent_before - self.transport.get_write_buffer_size()
        if taken >= self._stall_seconds * MIN_BYTES_PER_SECOND:
            self._time_reading()
        else:
            self._drop("reading")

    def _drop(self, stopped: str) -> None:
        log.info("dropped a stalled client", stopped=stopped)
        self.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
