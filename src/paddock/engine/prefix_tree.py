"""Which tokens each KV page holds, who is using it, and which to evict.

A page's parent holds the tokens just before its own. Only full pages have children or several
users. A page that matches in part is copied, so a fork can fall on any token.
"""

import bisect
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class _Page:
    id: int
    tokens: tuple[int, ...] = ()
    parent: "_Page | None" = None
    children: list["_Page"] = field(default_factory=list)  # sorted by tokens
    users: int = 0


@dataclass(frozen=True, slots=True)
class Match:
    pages: list[int]  # whole pages to share
    partial_page: int | None  # a page to copy, whose first tokens follow those
    length: int  # in tokens, the partial page's included


class PrefixTree:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self.page_tokens = page_tokens
        self._root = _Page(-1)
        self._pages = [_Page(page) for page in range(pages)]
        self._free = list(reversed(range(pages)))
        # Least recently used first. Pages are released deepest first, so the first is a leaf.
        self._cached: OrderedDict[int, None] = OrderedDict()

    @property
    def total(self) -> int:
        return len(self._pages)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def in_use(self) -> int:
        return self.total - self.available()

    def available(self, keeping: Sequence[int] = ()) -> int:
        """How many pages could be allocated once those in `keeping` are retained."""
        return len(self._free) + len(self._cached) - sum(page in self._cached for page in keeping)

    def match(self, tokens: Sequence[int], limit: int) -> Match:
        """The longest stored prefix of `tokens[:limit]`."""
        pages: list[int] = []
        parent = self._root
        while True:
            start = len(pages) * self.page_tokens
            wanted = tuple(tokens[start : min(limit, start + self.page_tokens)])
            child, common = _closest_child(parent, wanted)
            if not child or common < self.page_tokens:
                return Match(pages, child.id if child else None, start + common)
            pages.append(child.id)
            parent = child

    def retain(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._pages[page].users += 1
            self._cached.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in map(self._pages.__getitem__, reversed(pages)):
            page.users -= 1
            if page.users == 0 and page.parent:
                self._cached[page.id] = None
            elif page.users == 0:
                self._free.append(page.id)

    def allocate(self) -> int:
        page = self._pages[self._free.pop() if self._free else self._cached.popitem(last=False)[0]]
        _detach(page)
        page.users = 1
        return page.id

    def publish(self, previous: int | None, page_id: int, tokens: Sequence[int]) -> int:
        """Record what a page now holds, and return the page to use from here on.

        That is another one if it is full of the same text: equal text gives equal bits.
        """
        page, held = self._pages[page_id], tuple(tokens)
        parent = self._root if previous is None else self._pages[previous]
        _detach(page)
        twin, common = _closest_child(parent, held)
        if twin and common == self.page_tokens:
            self.retain([twin.id])
            self.release([page_id])
            return twin.id
        page.tokens, page.parent = held, parent
        bisect.insort(parent.children, page, key=_TOKENS)
        return page_id


def _detach(page: _Page) -> None:
    if page.parent:
        siblings = page.parent.children
        del siblings[siblings.index(page, bisect.bisect_left(siblings, page.tokens, key=_TOKENS))]
        page.parent = None


def _closest_child(parent: _Page, tokens: tuple[int, ...]) -> tuple[_Page | None, int]:
    """In a sorted list, the longest common prefix is with a neighbour."""
    at = bisect.bisect_left(parent.children, tokens, key=_TOKENS)
    best, longest = None, 0
    for child in parent.children[max(at - 1, 0) : at + 1]:
        common = _common_length(child.tokens, tokens)
        if common > longest:
            best, longest = child, common
    return best, longest


def _common_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
