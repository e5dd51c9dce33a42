"""Finds strings in text that arrives in pieces."""

import re
from collections.abc import Collection


class StopStrings:
    """Built once for a request, and shared by its candidates."""

    def __init__(self, strings: Collection[str]) -> None:
        self.pattern = re.compile("|".join(map(re.escape, strings)) or "(?!)")
        self._beginnings = {string[:end] for string in strings for end in range(1, len(string))}
        self._longest = max(map(len, strings), default=0)

    def undecided_from(self, text: str) -> int:
        """Where the longest ending of `text` starts that could still grow into a match."""
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start:] in self._beginnings:
                return start
        return len(text)


class StopScanner:
    """Passes text through up to the first stop string, holding back what might begin one."""

    def __init__(self, stops: StopStrings) -> None:
        self.matched: str | None = None
        self.rest = ""  # what followed the match
        self._stops = stops
        self._held = ""
        self._hidden: list[range] = []  # places in the held text

    def feed(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        self._held += text
        if match := self._stops.pattern.search(self._held):
            self.matched, self.rest = match[0], self._held[match.end() :]
            self._held = self._held[: match.start()]
            return self.flush()
        return self._release(self._stops.undecided_from(self._held))

    def feed_hidden(self, spelling: str) -> str:
        """Like `feed`, for a special token: it can be part of a match, but is never output."""
        text = self._held + spelling
        if not self._stops.pattern.search(text) and self._stops.undecided_from(text) == len(text):
            return ""  # the text on either side of it will be adjacent, and may match
        self._hidden.append(range(len(self._held), len(text)))
        return self.feed(spelling)

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, end: int) -> str:
        text, self._held = self._held[:end], self._held[end:]
        if self._hidden:
            text = "".join(c for i, c in enumerate(text) if not any(i in h for h in self._hidden))
            self._hidden = [
                range(h.start - end, h.stop - end) for h in self._hidden if h.stop > end
            ]
        return text
