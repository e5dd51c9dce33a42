"""Runs and calls off several calls as one, counts what is in progress, and hears stop signals."""

import asyncio
import signal
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakSet

Result = TypeVar("Result")

# `Task.cancelling` cannot stand in for this, since it also counts a timeout that is expiring.
_cancelled: WeakSet[asyncio.Future[Any]] = WeakSet()


def cancel_once(task: asyncio.Future[Any]) -> None:
    """A second cancellation would cut the task's clean-up short."""
    if task not in _cancelled:
        _cancelled.add(task)
        task.cancel()


async def call_off(*tasks: asyncio.Future[Any]) -> None:
    """Cancel the tasks and wait for their end, whatever it is. Several callers may, at once."""
    for task in tasks:
        cancel_once(task)
    await asyncio.gather(*tasks, return_exceptions=True)


async def together(*calls: Awaitable[Result]) -> list[Result]:
    """As `asyncio.gather`, but the first failure also cancels the rest."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await call_off(*tasks)


class Activity:
    """Counts what is in progress. Its events say when there is none, and when there is some."""

    def __init__(self) -> None:
        self.count = self._peak = 0
        self.idle = asyncio.Event()
        self.busy = asyncio.Event()
        self.idle.set()

    @contextmanager
    def hold(self) -> Iterator[None]:
        self.count += 1
        self._peak = max(self._peak, self.count)
        self.idle.clear()
        self.busy.set()
        try:
            yield
        finally:
            self.count -= 1
            if self.count == 0:
                self.busy.clear()
                self.idle.set()

    def take_peak(self) -> int:
        """The most at once since the last call."""
        peak, self._peak = self._peak, self.count
        return peak


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class StopSignals:
    first: asyncio.Event = field(default_factory=asyncio.Event)
    second: asyncio.Event = field(default_factory=asyncio.Event)

    def receive(self) -> None:
        (self.second if self.first.is_set() else self.first).set()


@contextmanager
def stop_signals() -> Iterator[StopSignals]:
    loop, signals = asyncio.get_running_loop(), StopSignals()
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, signals.receive)
    try:
        yield signals
    finally:
        for number, handler in before.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)


async def race(*contenders: Awaitable[object]) -> None:
    """Wait for the first to end, then cancel the rest. Raises what any of them raised."""
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()
