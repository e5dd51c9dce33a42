"""Reads rows from JSON Lines or CSV, as people and spreadsheets really save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paddock.errors import ConfigurationError
from paddock.spec.problems import describe_problems

MAX_LINES_ABOVE_HEADER = 50

_BETWEEN_VALUES = re.compile(r"(?:[\s,\[\]]|(?:#|//|```).*)*+")
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that no text has, so that commas stay in their cell

Rows = Iterator[tuple[int, Any]]  # each with the number of its first line


def looks_like_json(text: str) -> bool:
    return text.startswith("{", _skip_gap(text, 0))


def json_rows(text: str, path: Path, noun: str) -> Rows:
    """Indented objects and one big array read as JSON Lines do. `noun` says what a row is."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (found := _skip_gap(text, end)) < len(text):
        line += text.count("\n", start, found)
        start = found
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ConfigurationError(
                f"{path}, line {error.lineno}: This is not JSON ({error.msg}, column "
                f"{error.colno}). Write each {noun} as one JSON object on a line."
            ) from error
        except RecursionError as error:
            raise ConfigurationError(f"{path} has JSON that nests too deeply.") from error
        except ValueError as error:
            raise ConfigurationError(f"{path}, line {line}: A number is too long.") from error
        yield line, value


def column_name(text: str) -> str:
    """`Model A` and `model-a` are `model_a`."""
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_")


def table_rows(text: str, path: Path, is_header: Callable[[Sequence[str]], bool]) -> Rows | None:
    """Rows by column name, or None if there is no header. The header shows the delimiter."""
    lines = io.StringIO(text)
    for number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER + 1), start=1):
        for delimiter in [each for each in _DELIMITERS if each in line] or [_ONE_COLUMN]:
            header = [column_name(cell) for cell in line[:10_000].split(delimiter)]
            if is_header(header):
                csv.field_size_limit(max(csv.field_size_limit(), len(text)))
                return _rows_below(lines, number, header, delimiter, path)
    return None


def no_header(path: Path, columns: str) -> ConfigurationError:
    return ConfigurationError(
        f"{path} has no header with {columns}. At most {MAX_LINES_ABOVE_HEADER} lines may be "
        "above it."
    )


def explain(error: ValueError) -> str:
    """What is wrong with a row, in a sentence or a few."""
    return (
        describe_problems(error.errors())[0] if isinstance(error, ValidationError) else str(error)
    )


def _rows_below(
    lines: io.StringIO, above: int, header: list[str], delimiter: str, path: Path
) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = above + 1
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        is_note = not any(cells[1:]) and "".join(cells[:1])[:1] in ("", "#", "`")
        if any(cells[len(header) :]):
            raise ConfigurationError(
                f"{path}, line {line}: There are {len(cells)} cells under {len(header)} columns. "
                f"Put quotes round any cell that contains {delimiter!r}."
            )
        if not is_note and not _repeats(header, cells):
            yield line, dict(zip(header, cells, strict=False))
        line = above + reader.line_num + 1


def _repeats(header: Sequence[str], cells: Sequence[str]) -> bool:
    """Joining files leaves their headers among the rows."""
    return all(name == column_name(cell) for name, cell in zip(header, cells, strict=False))


def _skip_gap(text: str, start: int) -> int:
    gap = _BETWEEN_VALUES.match(text, start)
    return gap.end() if gap else start
