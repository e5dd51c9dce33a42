"""Runs one request for each candidate, and reads them as one stream."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Fanout(Generic[Item]):
    """Servers differ on `n`, and none can end one of `n` early, so each has its own request."""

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
