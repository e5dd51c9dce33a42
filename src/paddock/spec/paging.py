"""How much of a long list one request gets."""

import itertools
from collections.abc import Iterator

PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000


def windows(wanted: int | None) -> Iterator[dict[str, int]]:
    """The `skip` and `limit` of each request, for that many items, or without end."""
    for skip in itertools.count(0, MAX_PAGE_SIZE):
        left = MAX_PAGE_SIZE + 1 if wanted is None else wanted - skip
        yield {"skip": skip, "limit": min(left, MAX_PAGE_SIZE)}
        if left <= MAX_PAGE_SIZE:
            return
