"""The memory that loaded models share."""

import asyncio
import math
import time
from typing import Protocol

from paddock.errors import OutOfMemoryError, UnavailableError
from paddock.telemetry import get_logger

MIB = 1 << 20
ROOM_SECONDS = 60.0  # how long a load waits for busy models
_POLL_SECONDS = 0.02

log = get_logger(__name__)


class Resident(Protocol):
    pinned: bool
    last_used: float

    @property
    def name(self) -> str: ...

    @property
    def idle(self) -> bool:
        """Loaded, and doing nothing."""

    async def unload(self) -> None:
        """It calls `Memory.release` once the memory is free."""


class Memory:
    """A limit that is not `strict` is a guess. It unloads idle models, but refuses none."""

    def __init__(self, limit_bytes: float = math.inf, *, strict: bool = False) -> None:
        self.limit_bytes = limit_bytes
        self._strict = strict
        self._held: dict[Resident, int] = {}

    @property
    def free_bytes(self) -> float:
        return self.limit_bytes - sum(self._held.values())

    async def reserve(self, who: Resident, nbytes: int) -> None:
        """Make room by unloading idle models, least recently used first, or else wait for it."""
        deadline = time.monotonic() + ROOM_SECONDS
        while self.free_bytes < nbytes:
            self._check_possible(who, nbytes)
            idle = self._evictable()
            enough = self.free_bytes + sum(self._held[each] for each in idle) >= nbytes
            if idle and (enough or not self._strict):
                await self._evict(idle[0])
            elif not self._strict:
                break
            elif time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
            else:
                busy = ", ".join(each.name for each in self._held if each not in idle)
                raise UnavailableError(
                    f"There is no room to load {who.name} while these are in use: {busy}. "
                    "Try again shortly, or raise --memory-mb."
                )
        self._held[who] = nbytes

    async def settle(self, who: Resident, nbytes: int) -> None:
        """Replace an estimate by what the loaded model reports."""
        self._check_possible(who, nbytes)
        self._held[who] = nbytes
        await self.trim()

    async def trim(self, idle_seconds: float = 0.0) -> None:
        """Unload idle models until the rest are within the limit."""
        while self.free_bytes < 0 and len(self._held) > 1 and (idle := self._evictable()):
            if time.monotonic() - idle[0].last_used < idle_seconds:
                return
            await self._evict(idle[0])

    def release(self, who: Resident) -> None:
        self._held.pop(who, None)

    def _evictable(self) -> list[Resident]:
        idle = (each for each in self._held if each.idle and not each.pinned)
        return sorted(idle, key=lambda each: each.last_used)

    async def _evict(self, victim: Resident) -> None:
        log.info("unloading an idle model to make room", model=victim.name)
        await victim.unload()

    def _check_possible(self, who: Resident, nbytes: int) -> None:
        pinned = sum(size for each, size in self._held.items() if each.pinned and each is not who)
        if self._strict and pinned + nbytes > self.limit_bytes:
            taken = f", of which pinned models take {pinned // MIB:,}" if pinned else ""
            raise OutOfMemoryError(
                f"{who.name} needs {math.ceil(nbytes / MIB):,} MiB, and --memory-mb is "
                f"{int(self.limit_bytes) // MIB:,}{taken}. Raise it, lower --kv-cache-mb"
                f"{', or unpin a model' if pinned else ''}."
            )
