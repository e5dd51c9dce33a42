"""Tells a step that is stuck from one that is only slow."""

import math
import time
from collections.abc import Callable

from paddock.spec.deployment import BackendStatus

# A large model, or a busy machine, takes minutes over one step on a CPU. A fault can spin too.
COMPUTING_FACTOR = 10
_COMPUTING_SHARE = 0.02  # of one core, which is several times what answering the probes takes


class StepWatch:
    """A step may run for `seconds`, and ten times as long while it computes on a CPU.

    The wait for a GPU spins, so there the process's own time says nothing.
    """

    def __init__(
        self, seconds: float, cpu_seconds: Callable[[], float] = time.process_time
    ) -> None:
        self._seconds = seconds
        self._cpu_seconds = cpu_seconds
        self._used, self._computed_at = cpu_seconds(), -math.inf

    def overrun(self, status: BackendStatus) -> float | None:
        """The limit that the current step has passed, if any. Ask it again and again."""
        now, used, limit = time.monotonic(), self._cpu_seconds(), self._seconds
        if used - self._used >= _COMPUTING_SHARE * limit:
            self._used, self._computed_at = used, now
        if status.info.device.startswith("cpu") and now - self._computed_at <= limit:
            limit *= COMPUTING_FACTOR
        return limit if status.load.step_seconds > limit else None
