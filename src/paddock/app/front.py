"""The life of the front process: listen, bring the models up, serve, drain."""

import asyncio
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import uvicorn

from paddock.app.listener import listen, url_of
from paddock.app.signals import StopSignals, race, stop_signals
from paddock.errors import ConfigurationError
from paddock.fleet.deployment import Deployment
from paddock.fleet.fleet import DEFAULT_ALIAS, Fleet
from paddock.fleet.names import assign_ids
from paddock.jobs.home import Home
from paddock.jobs.pipeline import Pipeline, StageObserver
from paddock.jobs.prepare import Recipe
from paddock.runtimes.local import LocalRuntime
from paddock.settings import Settings, read_api_key
from paddock.telemetry import get_logger

LAST_WORDS_SECONDS = 2.0  # for responses that are still being written when the replicas stop
_WANTED_OPEN_FILES = 10_240  # the most that macOS grants

log = get_logger(__name__)


class Observer(StageObserver, Protocol):
    def listening(self, url: str, home: Home) -> None: ...

    def ready(self, url: str, deployments: Sequence[Deployment]) -> None: ...

    def draining(self, requests: int) -> None: ...


def run_server(settings: Settings, observer: Observer) -> None:
    """Serve until SIGINT or SIGTERM. However this ends, no child process outlives it."""
    if not settings.model:
        raise ConfigurationError(
            "Name a model to run, such as: paddock run HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    if settings.revision and len(set(settings.model)) > 1:
        raise ConfigurationError("--revision belongs to one model, but several were given.")
    api_key = read_api_key(settings)
    with listen(settings.host, settings.port) as listener:
        _allow_more_open_files()
        asyncio.run(_Front(settings, api_key, listener, observer).run())


class _Front:
    def __init__(
        self, settings: Settings, api_key: str | None, listener: socket.socket, observer: Observer
    ) -> None:
        self._settings = settings
        self._listener = listener
        self._observer = observer
        self._home = Home(settings.home)
        self._fleet = Fleet()
        self._runtime = LocalRuntime(hang_seconds=settings.hang_seconds)
        self._http = _create_http_server(self._fleet, settings, api_key)

    async def run(self) -> None:
        self._home.create()
        with stop_signals() as signals:
            serving = asyncio.create_task(self._http.serve(sockets=[self._listener]))
            try:
                await race(self._serve_models(), signals.first.wait(), asyncio.shield(serving))
                await self._drain(signals)
            finally:
                await self._runtime.close()
                await self._stop_http(serving, signals)

    async def _serve_models(self) -> None:
        settings, url = self._settings, url_of(self._listener)
        self._observer.listening(url, self._home)
        pipeline = Pipeline(
            self._runtime, self._home, settings.engine, settings.stress_requests, self._observer
        )
        # One at a time, since quantizing and the stress check each take every core.
        for model, name in assign_ids(settings.model).items():
            service = await pipeline.bring_up(name, Recipe.of(model, settings))
            aliases = () if self._fleet.deployments() else (DEFAULT_ALIAS,)
            self._fleet.add(
                Deployment(name, model, service, max_queue=settings.max_queue, aliases=aliases)
            )
        self._fleet.finish_starting()
        self._observer.ready(url, self._fleet.deployments())
        await asyncio.Event().wait()

    async def _drain(self, signals: StopSignals) -> None:
        """HTTP stays up meanwhile, so that `/ready` can turn a load balancer away."""
        self._observer.draining(self._in_flight())
        await race(
            self._fleet.drain(), signals.second.wait(), asyncio.sleep(self._settings.drain_seconds)
        )
        if unfinished := self._in_flight():
            log.warning("stopping with requests unfinished", requests=unfinished)

    async def _stop_http(self, serving: asyncio.Task[None], signals: StopSignals) -> None:
        self._http.should_exit = True
        await race(
            asyncio.shield(serving), signals.second.wait(), asyncio.sleep(LAST_WORDS_SECONDS)
        )
        for connection in list(self._http.server_state.connections):
            connection.transport.abort()
        await race(serving, asyncio.sleep(LAST_WORDS_SECONDS))

    def _in_flight(self) -> int:
        return sum(deployment.in_flight for deployment in self._fleet.deployments())


def _create_http_server(fleet: Fleet, settings: Settings, api_key: str | None) -> uvicorn.Server:
    # Imported once the port is bound: it is slow to load, and a taken port should fail at once.
    from paddock.api.options import ApiOptions
    from paddock.api.server import create_server

    options = ApiOptions(
        api_key=api_key, max_decisions=settings.max_decisions, max_queue=settings.max_queue
    )
    return create_server(fleet, options)


def _allow_more_open_files() -> None:
    """A request holds two sockets, and some shells start programs with a limit of 256 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
