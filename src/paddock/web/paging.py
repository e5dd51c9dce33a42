"""One page of a long list."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

PAGE_SIZE = 50
_MAX_DIGITS = 7


@dataclass(frozen=True)
class Paging:
    number: int  # from 1
    total: int  # items on all pages
    size: int = PAGE_SIZE

    @classmethod
    def asked(cls, query: Mapping[str, str], total: int, size: int = PAGE_SIZE) -> Self:
        """A page that there is not gives the nearest that there is."""
        given = query.get("page", "")
        number = int(given[:_MAX_DIGITS]) if given.isdecimal() else 1
        return cls(max(1, min(number, math.ceil(total / size))), total, size)

    @property
    def start(self) -> int:
        return (self.number - 1) * self.size

    @property
    def end(self) -> int:
        return min(self.total, self.start + self.size)
