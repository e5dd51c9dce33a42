"""Picks a request's replica: the one that has its prefix, unless that one is overloaded."""

from collections import OrderedDict
from collections.abc import Mapping

REMEMBERED_KEYS = 50_000


class Router:
    def __init__(self, target_ongoing: float) -> None:
        self._target_ongoing = target_ongoing
        self._homes: OrderedDict[int, str] = OrderedDict()
        self._newcomers = 0

    def choose(self, key: int, ongoing: Mapping[str, int]) -> str:
        """`ongoing` counts the requests of each replica that can take one."""
        home, least = self._homes.pop(key, ""), min(ongoing.values())
        # Moving costs a whole prefill, so it takes a replica that is busy and well above another.
        if home not in ongoing or ongoing[home] >= max(self._target_ongoing, 1.5 * least + 2):
            quietest = [name for name, count in ongoing.items() if count == least]
            home = quietest[self._newcomers % len(quietest)]
            self._newcomers += 1
        self._homes[key] = home
        if len(self._homes) > REMEMBERED_KEYS:
            self._homes.popitem(last=False)
        return home
