"""The life of the front process: listen, bring the models up, serve, drain."""

import asyncio
import resource
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Protocol

from paddock import environment
from paddock.access.sessions import end_sessions_of_another_key
from paddock.concurrency import StopSignals, race, stop_signals, together
from paddock.http.listener import url_of
from paddock.http.server import HttpLimits, Server
from paddock.runtimes.protocol import Runtime
from paddock.server.app import create_app
from paddock.server.given_models import bring_up
from paddock.server.platform import Platform, open_platform
from paddock.settings import Settings
from paddock.spec.records import SubmissionRecord
from paddock.spec.submission import Submission
from paddock.telemetry import get_logger

LAST_WORDS_SECONDS = 2.0  # for responses that are still being written when the replicas stop
_WANTED_OPEN_FILES = 10_240  # the most that macOS grants

log = get_logger(__name__)


class Observer(Protocol):
    def listening(self, url: str) -> None: ...

    def watch(self, record: SubmissionRecord) -> None:
        """A given model's record, with the log entries that are new."""

    def ready(self, url: str, models: Sequence[str], *, can_chat: bool) -> None: ...

    def draining(self, requests: int) -> None: ...


async def run_server(
    settings: Settings,
    models: Sequence[Submission],
    api_key: str | None,
    listener: socket.socket,
    observer: Observer,
    runtime: Runtime | None = None,
) -> None:
    """Until SIGINT or SIGTERM. However this ends, no child process outlives it."""
    _allow_more_open_files()
    serving: asyncio.Task[None] | None = None

    async def live() -> None:
        nonlocal serving
        async with open_platform(settings, runtime) as platform:
            await end_sessions_of_another_key(platform.db, api_key)
            http = Server(create_app(platform, api_key, HttpLimits()), HttpLimits())
            environment.collect_garbage_as_usual()
            serving = asyncio.create_task(http.serve(sockets=[listener]))
            stack.push_async_callback(_stop_http, http, serving, signals)
            loading = _serve_models(platform, models, url_of(listener), observer)
            await race(loading, signals.first.wait(), asyncio.shield(serving))
            await _drain(platform, signals, observer)

    async def stopped_before_serving() -> None:
        """Reaching a database or a cluster can take long, and there is nothing yet to drain."""
        await signals.first.wait()
        if serving is not None:
            await asyncio.Event().wait()

    async with AsyncExitStack() as stack:
        signals = stack.enter_context(stop_signals())
        await race(live(), stopped_before_serving())


async def _serve_models(
    platform: Platform, models: Sequence[Submission], url: str, observer: Observer
) -> None:
    observer.listening(url)
    if models:
        await bring_up(platform, models, observer.watch)
    await platform.fleet_sync.restore(pinned=True)
    platform.fleet.finish_starting()
    can_chat = bool(platform.fleet.serving("chat"))
    observer.ready(url, [model.model_repo for model in models], can_chat=can_chat)
    if not models:
        await platform.fleet_sync.restore(pinned=False)
    await asyncio.Event().wait()


async def _drain(platform: Platform, signals: StopSignals, observer: Observer) -> None:
    """HTTP stays up meanwhile, so that `/ready` can turn a load balancer away."""

    def in_flight() -> int:
        return sum(deployment.in_flight for deployment in platform.fleet.deployments())

    observer.draining(in_flight())
    # Background work stops now, or it would keep its models busy through the drain.
    finishing = together(platform.fleet.drain(), platform.reconciler.stop_working())
    await race(finishing, signals.second.wait(), asyncio.sleep(platform.settings.drain_seconds))
    if unfinished := in_flight():
        log.warning("stopping with requests unfinished", requests=unfinished)


async def _stop_http(http: Server, serving: asyncio.Task[None], signals: StopSignals) -> None:
    http.stop()
    await race(asyncio.shield(serving), signals.second.wait(), asyncio.sleep(LAST_WORDS_SECONDS))
    for connection in list(http.server_state.connections):
        connection.transport.abort()
    await race(serving, asyncio.sleep(LAST_WORDS_SECONDS))


def _allow_more_open_files() -> None:
    """A request holds two sockets, and some shells start programs with a limit of 256 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
