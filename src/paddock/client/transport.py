"""How the client reaches a server: its address, its key, retries and errors."""

import itertools
import json
import os
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlencode

import httpx2
from pydantic import TypeAdapter

from paddock.errors import BusyError, ConfigurationError, PaddockError, UnavailableError
from paddock.spec.arena import Leaderboard
from paddock.spec.hosts import is_loopback
from paddock.spec.records import MAX_PAGE_SIZE, SubmissionPage

DEFAULT_URL = "http://127.0.0.1:8000"
LONGEST_RETRY_SECONDS = 10  # told to wait longer, the client leaves that to its caller

_Reply = TypeVar("_Reply")
_Page = TypeVar("_Page", Leaderboard, SubmissionPage)
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def segment(name: str) -> str:
    """A name as one step of a path. Dots are spelt out, or `..` would step back."""
    return quote(name, safe="").replace(".", "%2E")


def without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def with_query(path: str, **parameters: object) -> str:
    return f"{path}?{urlencode(without_none(parameters), doseq=True)}"


class Transport:
    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 600.0,
        retries: int = 2,
    ) -> None:
        address = _parse_url(url or os.environ.get("PADDOCK_URL") or DEFAULT_URL)
        self.url = str(address.copy_with(username=None, password=None))
        self._retries = max(retries, 0)
        self._http = httpx2.Client(
            base_url=address,
            headers=_headers(os.environ.get("PADDOCK_API_KEY", "") if api_key is None else api_key),
            timeout=httpx2.Timeout(timeout, connect=10.0),
            trust_env=not is_loopback(address.host),  # a proxy has its own loopback
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes its connections, as the end of a `with` block does."""
        self._http.close()

    def _call(self, reply: type[_Reply], path: str, body: object = None, **how: Any) -> _Reply:
        with self._request(path, body, **how) as response:
            try:
                # A newer server may say more than this client knows of.
                parsed: _Reply = _adapter(reply).validate_json(response.read(), extra="ignore")
            except ValueError as error:
                raise self._not_paddock(response) from error
            return parsed

    def _pages(
        self, reply: type[_Page], path: str, wanted: int | None, **query: object
    ) -> Iterator[_Page]:
        """Enough of a long list for that many items, or all of it."""
        for skip in itertools.count(0, MAX_PAGE_SIZE):
            limit = MAX_PAGE_SIZE if wanted is None else min(wanted - skip, MAX_PAGE_SIZE)
            yield (page := self._call(reply, with_query(path, **query, skip=skip, limit=limit)))
            if skip + limit == wanted or skip + limit >= page.total:
                return

    def _events(self, path: str, body: object) -> Generator[Any, None, None]:
        with self._request(path, body) as response:
            for data in _event_data(response):
                if data == b"[DONE]":
                    return
                event = json.loads(data)
                if "error" in event:
                    raise PaddockError.from_wire(event["error"])
                yield event
        raise UnavailableError(f"The reply from {self.url} ended early. Try again.")

    @contextmanager
    def _request(self, path: str, body: object, **how: Any) -> Iterator[httpx2.Response]:
        """A GET, or with a body a POST. `how` overrides what the HTTP library is given."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        request: dict[str, Any] = {"method": method, "url": path, "content": content} | how
        try:
            for retries_left in range(self._retries, -1, -1):
                with self._http.stream(**request) as response:
                    if response.is_success:
                        yield response
                        return
                    error = self._read_error(response)
                if not (retries_left and isinstance(error, BusyError)):
                    raise error
                if error.retry_seconds > LONGEST_RETRY_SECONDS:
                    raise error
                time.sleep(error.retry_seconds)
        except httpx2.RequestError as failure:
            raise UnavailableError(
                f"No answer from {self.url} ({str(failure) or type(failure).__name__}). Start a "
                "server with `paddock run MODEL`, or give its address in --url or PADDOCK_URL."
            ) from failure

    def _read_error(self, response: httpx2.Response) -> PaddockError:
        try:
            error = PaddockError.from_wire(json.loads(response.read())["error"])
        except (ValueError, LookupError, TypeError, AttributeError):
            return self._not_paddock(response)
        error.status = response.status_code
        if isinstance(error, BusyError) and (wait := response.headers.get("retry-after", "")):
            error.retry_seconds = int(wait) if wait.isdecimal() else error.retry_seconds
        return error

    def _not_paddock(self, response: httpx2.Response) -> PaddockError:
        return UnavailableError(
            f"{self.url} answered with status {response.status_code}, but not as Paddock does. "
            "Check the address, and any proxy in between."
        )


def _parse_url(url: str) -> httpx2.URL:
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        address = httpx2.URL(url.rstrip("/").removesuffix("/v1"))  # /v1: as openai is given it
    except httpx2.InvalidURL:
        address = httpx2.URL()
    if address.scheme not in ("http", "https") or not address.host or (address.port or 0) > 65535:
        raise ConfigurationError(f"The server's address is not a URL such as {DEFAULT_URL}.")
    return address


def _headers(key: str) -> dict[str, str]:
    headers = {"content-type": "application/json"}
    if key := key.strip():
        if not re.fullmatch(r"[!-~]+", key):  # the HTTP library's own error would quote the key
            raise ConfigurationError("The API key must be printable ASCII, without spaces.")
        headers["authorization"] = f"Bearer {key}"
    return headers


def _event_data(response: httpx2.Response) -> Iterator[bytes]:
    # Split as bytes: text would also be split at U+2028 and others that a reply may contain.
    pending = b""
    for received in response.iter_bytes():
        *lines, pending = (pending + received).split(b"\n")
        yield from (line[5:].strip() for line in lines if line.startswith(b"data:"))
