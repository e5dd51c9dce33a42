"""Calls a server that speaks OpenAI's API, and puts its failures in Paddock's terms."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from paddock.errors import (
    BusyError,
    ContextLengthError,
    InvalidRequestError,
    PaddockError,
    UnavailableError,
)
from paddock.spec.hosts import is_loopback
from paddock.telemetry import printable

MAX_REPLY_BYTES = 256 * 2**20
_MAX_ERROR_BYTES = 2**16
_WORTH_REPEATING = (429, 502, 503, 504)
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length|too long", re.I)

Reply = TypeVar("Reply", bound=BaseModel)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Timeouts:
    connect_seconds: float = 10
    silence_seconds: float = 300  # before the first event, and between two
    # A request is sent again only if none of its answer has come. `Retry-After` overrides these.
    retry_seconds: tuple[float, ...] = (0.5, 2, 5)
    longest_retry_seconds: float = 20


class RouteMissingError(UnavailableError):
    """The server has no such route, or no such model."""


class ApiClient:
    """`name` starts a sentence. It belongs to the event loop that first uses it."""

    def __init__(
        self, name: str, url: str, timeouts: Timeouts, *, key: str = "", socket: str | None = None
    ) -> None:
        self._name, self._timeouts, self._key = name, timeouts, key
        # A Unix socket is quick to open. With none kept, its client has nothing to close.
        idle = 0 if socket else 64
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=idle, keepalive_expiry=2
        )
        self._http = httpx2.AsyncClient(
            base_url=url,
            headers={"Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx2.Timeout(timeouts.silence_seconds, connect=timeouts.connect_seconds),
            limits=limits,
            transport=httpx2.AsyncHTTPTransport(uds=socket, limits=limits) if socket else None,
            trust_env=not (socket or is_loopback(httpx2.URL(url).host)),
            follow_redirects=False,  # the key goes to the URL that was given, and nowhere else
        )

    async def fetch(self, path: str, body: Mapping[str, Any] | None, kind: type[Reply]) -> Reply:
        """GET, if there is no body."""
        async with self._open(path, body) as response:
            return self._parse(await self._read(response, MAX_REPLY_BYTES), kind)

    async def stream(
        self, path: str, body: Mapping[str, Any], kind: type[Reply]
    ) -> AsyncGenerator[Reply, None]:
        """Closing it hangs up, which makes the server stop."""
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        async with self._open(path, body) as response:
            events: Any = aiter(httpx2.EventSource(response))
            async with aclosing(events):
                while response.num_bytes_downloaded <= MAX_REPLY_BYTES:
                    # Comments that keep the connection alive do not count as an answer.
                    async with asyncio.timeout(self._timeouts.silence_seconds):
                        event = await anext(events, None)
                    if event is None or event.data == "[DONE]":
                        return
                    if event.data:
                        yield self._parse(event.data, kind)
            raise self.fault(f"sent more than {MAX_REPLY_BYTES // 2**20} MiB for one request")

    def fault(self, what: str) -> UnavailableError:
        return UnavailableError(f"{self._name} {what}. Check that server, and try again.")

    async def close(self) -> None:
        await self._http.aclose()

    @asynccontextmanager
    async def _open(
        self, path: str, body: Mapping[str, Any] | None
    ) -> AsyncIterator[httpx2.Response]:
        content = None if body is None else json.dumps(body).encode()
        method, headers = ("POST", {"Content-Type": "application/json"}) if content else ("GET", {})
        request = self._http.build_request(method, path, content=content, headers=headers)
        try:
            async with aclosing(await self._send(request)) as response:
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise self.fault(f"cannot be reached ({self._quote(error)})") from None
        except (TimeoutError, httpx2.TimeoutException):
            raise self.fault(f"was silent for {self._timeouts.silence_seconds:g} s") from None
        except httpx2.HTTPError as error:
            raise self.fault(f"broke off its answer ({self._quote(error)})") from None

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        pauses = list(self._timeouts.retry_seconds)
        while True:
            try:
                response = await self._http.send(request, stream=True)
            except httpx2.ConnectError:
                if not pauses:
                    raise
                await asyncio.sleep(pauses.pop(0))
                continue
            if response.is_success:
                return response
            async with aclosing(response):
                refusal = self._refusal(response, await self._read(response, _MAX_ERROR_BYTES))
            if response.status_code not in _WORTH_REPEATING or not pauses:
                raise refusal
            pause = pauses.pop(0)
            with suppress(ValueError):
                pause = max(0, float(response.headers.get("Retry-After", "")))
            if pause > self._timeouts.longest_retry_seconds:
                raise refusal
            await asyncio.sleep(pause)

    async def _read(self, response: httpx2.Response, limit: int) -> str:
        """What is past the limit is dropped, which leaves no valid JSON."""
        data = bytearray()
        pieces: Any = response.aiter_bytes()
        async with asyncio.timeout(self._timeouts.silence_seconds), aclosing(pieces):
            while len(data) <= limit and (piece := await anext(pieces, None)) is not None:
                data += piece
        return data.decode(errors="replace")

    def _parse(self, text: str, kind: type[Reply]) -> Reply:
        try:
            data = json.loads(text)
            if isinstance(data, dict) and (data.get("error") or data.get("object") == "error"):
                raise self.fault(f"failed while it answered ({self._quote(_message(text))})")
            return kind.model_validate(data)
        except (ValueError, RecursionError) as error:
            where = error.errors()[0]["loc"] if isinstance(error, ValidationError) else ()
            place = f", at {'.'.join(map(str, where))!r:.80}" if where else ""
            raise self.fault(f"sent something that is not in OpenAI's format{place}") from None

    def _refusal(self, response: httpx2.Response, text: str) -> PaddockError:
        status, said = response.status_code, self._quote(_message(text))
        if status in (401, 403):  # its words may quote part of the key
            return UnavailableError(
                f"{self._name} refused {'the key' if self._key else 'a request with no key'} "
                f"(HTTP {status}). Submit the model again with a key that it accepts."
            )
        if status in (400, 413, 422):
            kind = ContextLengthError if _TOO_LONG.search(text) else InvalidRequestError
            return kind(f"{self._name} refused the request: {said}")
        if status == 429:
            return BusyError(f"{self._name} is limiting requests ({said}). Try again shortly.")
        if status in (404, 405, 501) or response.is_redirect:
            return RouteMissingError(
                f"{self._name} answered HTTP {status} at {response.url.path} ({said}). Check the "
                "URL, which usually ends in /v1, and the model's name."
            )
        return self.fault(f"answered HTTP {status} ({said})")

    def _quote(self, said: object) -> str:
        text = str(said).replace(self._key, "[key]") if self._key else str(said)
        return printable(" ".join(text.split())[:300]) or "no reason given"


def _message(text: str) -> object:
    with suppress(ValueError, RecursionError, AttributeError):
        data = json.loads(text)
        error = data.get("error") or data
        return error if isinstance(error, str) else error.get("message") or error
    return text


class Fanout(Generic[Item]):
    """Runs one request for each candidate, and reads them as one stream.

    Servers differ on `n`, and none can end one of `n` early.
    """

    def __init__(self, sources: Iterable[AsyncGenerator[Item, None]]) -> None:
        self._items: list[Item] = []
        self._error: BaseException | None = None
        self._has_news = asyncio.Event()
        self._tasks = [asyncio.create_task(self._drain(source)) for source in sources]
        for task in self._tasks:
            task.add_done_callback(self._note_end)

    async def receive(self) -> list[Item]:
        """All that are ready. It is empty once every source has ended, and raises if one failed."""
        while not self._items:
            if self._error:
                raise self._error
            if all(
                task.done() and (task.cancelled() or not task.exception()) for task in self._tasks
            ):
                break
            self._has_news.clear()
            await self._has_news.wait()
        items, self._items = self._items, []
        return items

    def finish(self, candidate: int) -> None:
        # A timer runs after the loop's reads. anyio's Unix socket logs an error if a read that
        # is already due finds its task cancelled.
        task = self._tasks[candidate]
        task.get_loop().call_later(0, task.cancel)

    def close(self) -> None:
        for candidate, task in enumerate(self._tasks):
            if not task.done():
                self.finish(candidate)

    async def _drain(self, source: AsyncGenerator[Item, None]) -> None:
        async with aclosing(source):
            async for item in source:
                self._items.append(item)
                self._has_news.set()

    def _note_end(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            self._error = self._error or error
            self.close()
        self._has_news.set()


def candidate_seed(seed: int, candidate: int) -> int:
    """Within 31 bits, which every server takes. Neighbouring seeds share no candidate."""
    return (seed + candidate * 0x9E3779B1) % 2**31
