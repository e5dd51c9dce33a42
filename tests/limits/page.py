"""The rows of docs/reference/limits.md."""

import re
from pathlib import Path
from typing import NamedTuple

_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "hours": 3600, "day": 86_400, "": 1}
_AMOUNT = re.compile(r"(\d+(?:,\d{3})*) ?(KiB|MiB|GiB|hours|day|)")


class Row(NamedTuple):
    limit: str
    refusal: str = ""

    @property
    def amounts(self):
        """In bytes, seconds or ones."""
        return tuple(int(n.replace(",", "")) * _UNITS[u] for n, u in _AMOUNT.findall(self.limit))


def _read():
    text = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
    rows = (line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| "))
    return {what: Row(*rest) for what, *rest in rows if what != "What"}


ROWS = _read()
