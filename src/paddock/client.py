"""A small client for a running Paddock server."""

import json
import os
import re
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx2
from pydantic import BaseModel

from paddock.errors import BusyError, ConfigurationError, PaddockError, UnavailableError
from paddock.spec.decisions import Decision
from paddock.spec.replies import Health, ModelCard, SharedDecisions

__all__ = ["Client"]

DEFAULT_URL = "http://127.0.0.1:8000"

Options = Sequence[str | Mapping[str, str]] | Mapping[str, str]
"""Ids, `{"id", "description"}` objects, or a mapping of ids to descriptions."""

_Reply = TypeVar("_Reply", bound=BaseModel)
_LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}


class _ModelList(BaseModel):
    data: list[ModelCard]


class Client:
    """`url` and `api_key` default to PADDOCK_URL and PADDOCK_API_KEY.

    Failures are raised as the classes of `paddock.errors`. A busy server is asked again `retries`
    times, a second apart. `timeout` is the longest silence to wait through, in seconds.
    """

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
        self._retries = retries
        self._http = httpx2.Client(
            base_url=address,
            headers=_headers(api_key or os.environ.get("PADDOCK_API_KEY", "")),
            timeout=httpx2.Timeout(timeout, connect=10.0),
            trust_env=address.host not in _LOOPBACK_HOSTS,  # a proxy has its own loopback
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def health(self) -> Health:
        return self._call(Health, "/health")

    def models(self) -> list[ModelCard]:
        return self._call(_ModelList, "/v1/models").data

    def model(self, name: str | None = None) -> ModelCard:
        """The model that a name leads to; without one, the default model."""
        return self._call(ModelCard, f"/v1/models/{quote(name or 'default', safe='')}")

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        model: str | None = None,
        **parameters: Any,
    ) -> Generator[str, None, None]:
        """Yields one reply's text as it is written. Closing the generator cancels the reply.

        `parameters` are those of `/v1/chat/completions`, such as `temperature` or `max_tokens`.
        """
        if parameters.keys() & {"n", "tools", "logprobs", "stream"}:
            raise TypeError("chat() streams one reply's text. For more, use the openai client.")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        body = parameters | {"model": model, "messages": messages, "stream": True}
        with self._request("/v1/chat/completions", body) as response:
            for data in _event_data(response):
                if data == b"[DONE]":
                    return
                chunk = json.loads(data)
                if "error" in chunk:
                    raise PaddockError.from_wire(chunk["error"])
                for choice in chunk["choices"]:
                    if text := choice["delta"].get("content"):
                        yield text
        raise UnavailableError(f"The reply from {self.url} ended early. Try again.")

    def decide(
        self,
        state: Any,
        question: str,
        options: Options,
        *,
        model: str | None = None,
        debias: bool = False,
        temperature: float = 1.0,
    ) -> Decision:
        """The probability of each option, given `state`: a text, or anything that is JSON."""
        body = {"state": state, "model": model, "debias": debias, "temperature": temperature}
        body |= {"question": question, "options": _spell_out(options)}
        return self._call(Decision, "/decide", body)

    def decide_shared(
        self,
        state: Any,
        decisions: Sequence[Mapping[str, Any]],
        *,
        model: str | None = None,
        debias: bool = False,
        temperature: float = 1.0,
    ) -> SharedDecisions:
        """Many `{"id", "question", "options"}` about one state, which is computed once."""
        body = {"state": state, "model": model, "debias": debias, "temperature": temperature}
        body["decisions"] = [{**d, "options": _spell_out(d.get("options", ()))} for d in decisions]
        return self._call(SharedDecisions, "/decide/shared", body)

    def _call(self, reply: type[_Reply], path: str, body: object = None) -> _Reply:
        with self._request(path, body) as response:
            try:
                # A newer server may say more than this client knows of.
                return reply.model_validate_json(response.read(), extra="ignore")
            except ValueError as error:
                raise self._not_paddock(response) from error

    @contextmanager
    def _request(self, path: str, body: object) -> Iterator[httpx2.Response]:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            for retries_left in range(self._retries, -1, -1):
                with self._http.stream(method, path, content=content) as response:
                    if response.is_success:
                        yield response
                        return
                    error = self._read_error(response)
                if not (retries_left and isinstance(error, BusyError)):
                    raise error
                time.sleep(1)
        except httpx2.RequestError as failure:
            raise UnavailableError(
                f"No answer from {self.url} ({str(failure) or type(failure).__name__}). Start a "
                "server with `paddock run MODEL`, or give its address in --url or PADDOCK_URL."
            ) from failure

    def _read_error(self, response: httpx2.Response) -> PaddockError:
        try:
            return PaddockError.from_wire(json.loads(response.read())["error"])
        except (ValueError, LookupError, TypeError, AttributeError):
            return self._not_paddock(response)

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


def _spell_out(options: Options) -> list[Mapping[str, str]]:
    if isinstance(options, str):
        raise TypeError("`options` must be a list or a mapping, not one string.")
    if isinstance(options, Mapping):
        return [{"id": name, "description": text} for name, text in options.items()]
    return [{"id": option} if isinstance(option, str) else option for option in options]


def _event_data(response: httpx2.Response) -> Iterator[bytes]:
    # Split as bytes: text would also be split at U+2028 and others that a reply may contain.
    pending = b""
    for received in response.iter_bytes():
        *lines, pending = (pending + received).split(b"\n")
        yield from (line[5:].strip() for line in lines if line.startswith(b"data:"))
