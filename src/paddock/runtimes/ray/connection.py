"""The server's connection to Ray, which it makes again when it is lost, and calls to the agent."""

import asyncio
import logging
import os
import re
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray._private import ray_constants

from paddock.errors import ConfigurationError, UnavailableError
from paddock.runtimes.cluster import store_variables
from paddock.runtimes.ray.agent import Agent
from paddock.runtimes.ray.messages import NAMESPACE, ApplicationView, ClusterView
from paddock.telemetry import get_logger

CONNECT_SECONDS = 5.0
AGENT_START_SECONDS = 180.0
_FRESH_SECONDS = 0.5
_PING_SECONDS = 2.0
_SILENCE_SECONDS = 30.0
_MISSES = 3  # one is also what an agent that restarts gives
_JOIN_RETRIES = 3
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_MAX_CALLS = 100_000  # each waiting stage and each relayed request holds one
_OWN_OBJECT_STORE_BYTES = 200 << 20  # nothing large goes through it

log = get_logger(__name__)


class RayConnection:
    def __init__(self, address: str | None, owner: str) -> None:
        self.agent_name = f"paddock-{owner}"
        self.is_remote = (address or "").startswith("ray://")
        self.is_lost = False  # until `keep_open` has joined again
        self._address = address
        self._agent: Any = None
        self._looking = asyncio.Lock()
        self._stale_at = 0.0
        # A local Ray's processes end with the thread that started them, so that thread must stay.
        # It sends the calls too, in order: over ray://, sending one blocks until the head answers.
        self._thread = ThreadPoolExecutor(1, "ray")

    async def open(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._connect))
        try:
            await asyncio.wait_for(self._call("applications", "view"), AGENT_START_SECONDS)
        except (UnavailableError, TimeoutError) as error:
            raise ConfigurationError(
                f"Paddock could not start on Ray's head node: {_gist(error.__cause__ or error)}. "
                "Every node needs the same versions of Python, Ray and Paddock as this server."
            ) from error

    async def keep_open(self, on_outage: Callable[[str], None]) -> None:
        """Ray's client gives up on a head that is away for 30 s, and on one that has restarted."""
        misses = 0
        while True:
            await asyncio.sleep(_PING_SECONDS)
            try:
                await self._ping(on_outage)
            except UnavailableError as error:
                if (misses := misses + 1) < _MISSES:
                    continue
                log.error("lost the connection to Ray", cause=error.message)
                await self._join_again(on_outage)
            misses = 0

    async def call(self, part: str, method: str, *arguments: Any) -> Any:
        self.check_connected()
        return await self._call(part, method, *arguments)

    def check_connected(self) -> None:
        if self.is_lost:
            raise UnavailableError(self._outage)

    async def applications(self) -> dict[str, ApplicationView]:
        """This server's own, by name."""
        views: dict[str, ApplicationView] = await self.call("applications", "view")
        return views

    async def cluster(self) -> ClusterView:
        """A view may be a moment old, so that many waiting stages share one."""
        async with self._looking:
            if time.monotonic() >= self._stale_at:
                self._cluster: ClusterView = await self.call("agent", "cluster")
                self._stale_at = time.monotonic() + _FRESH_SECONDS
        return self._cluster

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    @property
    def _outage(self) -> str:
        return f"Ray's head at {self._address} is out of reach. Paddock keeps trying it."

    async def _call(self, part: str, method: str, *arguments: Any) -> Any:
        def send() -> "Future[Any]":
            future: Future[Any] = self._agent.call.remote(part, method, *arguments).future()
            return future

        try:
            answer = asyncio.wrap_future(await asyncio.wrap_future(self._thread.submit(send)))
            answer.add_done_callback(lambda done: done.exception())  # even if its caller has left
            # Shielded, because Ray fails when it completes a future that was cancelled.
            return await asyncio.shield(answer)
        except Exception as error:  # the Ray client's own errors have no common class
            raise UnavailableError(f"Ray did not answer: {_gist(error)}.") from error

    async def _ping(self, on_outage: Callable[[str], None]) -> None:
        """Silence is reported, but is no reason to hang up on the stages that are running."""
        alarm = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, on_outage, self._outage)
        try:
            await self._call("agent", "ping")
        finally:
            alarm.cancel()

    async def _join_again(self, on_outage: Callable[[str], None]) -> None:
        self.is_lost = True
        while self.is_lost:
            on_outage(self._outage)
            try:
                await asyncio.wrap_future(self._thread.submit(self._disconnect))
                await self.open()
                self.is_lost = False
            except Exception as error:
                log.debug("could not join Ray again", cause=_gist(error))
                await asyncio.sleep(_PING_SECONDS)
        log.info("joined Ray again")

    def _connect(self) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # That handler takes SIGTERM for a crash, and aborts the server while it drains.
        ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
        options: dict[str, Any] = {}
        if self._address is None:
            options = {"include_dashboard": False, "object_store_memory": _OWN_OBJECT_STORE_BYTES}
        try:
            _knock(self._address or "")
            _init(self._address or "local", options)
        except Exception as error:
            raise ConfigurationError(
                f"Could not {f'join Ray at {self._address}' if self._address else 'start Ray'}: "
                f"{_gist(error)}. Check --ray-address, and that RAY_AUTH_MODE and RAY_AUTH_TOKEN "
                "are the cluster's."
            ) from error
        with suppress(ValueError):  # a killed server's agent may linger for a while
            ray.kill(ray.get_actor(self.agent_name))
        self._agent = (
            ray.remote(Agent)
            .options(
                name=self.agent_name,
                num_cpus=0,
                resources=_ON_THE_HEAD,
                max_concurrency=_MAX_CALLS,
                max_restarts=-1,
            )
            .remote(f"{self.agent_name}-", self._address is None, store_variables())
        )

    def _disconnect(self) -> None:
        agent, self._agent = self._agent, None
        with suppress(Exception):  # the cluster may be gone
            if agent is not None and ray.is_initialized():  # or `kill` would start a Ray here
                ray.kill(agent)
        ray.shutdown()


def _init(address: str, options: dict[str, Any]) -> None:
    """Over ray://, the head forks a process for each client, which now and then dies at once."""
    join = partial(
        ray.init, address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR
    )
    for _ in range(_JOIN_RETRIES):
        try:
            join(**options)
            return
        except ConnectionAbortedError as error:
            log.warning("Ray's head could not take this client, trying again", cause=_gist(error))
    join(**options)


def _knock(address: str) -> None:
    """Ray would retry a wrong address for minutes."""
    if match := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:(\d{1,5})", address):
        socket.create_connection((match[1], int(match[2])), CONNECT_SECONDS).close()


def _gist(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip().rstrip(".")[:500]
