"""Counts what each caller has done in the last minute. Each server counts for itself."""

import math
from collections import OrderedDict, deque
from time import monotonic

_SECONDS = 60


class Windows:
    """A caller is forgotten a minute after their last turn, however many there have been."""

    def __init__(self) -> None:
        self._turns: OrderedDict[str, deque[float]] = OrderedDict()  # the longest quiet first

    def __len__(self) -> int:
        return len(self._turns)

    def take(self, who: str, per_minute: int) -> int:
        """0 if they may go ahead, or else the seconds until they may."""
        now = monotonic()
        while self._turns and next(iter(self._turns.values()))[-1] <= now - _SECONDS:
            self._turns.popitem(last=False)
        turns = self._turns.setdefault(who, deque())
        while turns and turns[0] <= now - _SECONDS:
            turns.popleft()
        if len(turns) >= per_minute:
            return max(math.ceil(turns[0] + _SECONDS - now), 1)
        turns.append(now)
        self._turns.move_to_end(who)
        return 0
