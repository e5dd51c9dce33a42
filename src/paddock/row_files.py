"""Reads rows from JSON Lines, a CSV file or an Excel workbook, or names the line that stops it."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paddock.errors import ConfigurationError
from paddock.spec.base import describe_problems
from paddock.user_files import decode_text, read_bytes

MAX_LINES_ABOVE_HEADER = 50
MAX_SHEET_ROWS = 1 << 20  # Excel's own limit
MAX_SHEET_COLUMNS = 256

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that no text has, so that commas stay in their cell
_COMMENT = re.compile(r"#+(\s|$)")
_FENCE = re.compile(r"```\w*")
_BETWEEN_VALUES = re.compile(r"(?:[\s,\[\]]|(?:#|//).*)*+")
_OBJECT = re.compile(r"""(```.*\s*)?[\s\[]*\{\s*["'\u201c]""")  # and not text such as {{char}}

Rows = Iterator[tuple[int, Any]]  # each with the number of its first line
IsHeader = Callable[[Sequence[str]], bool]
Say = Callable[[str], None]


def looks_like_json(text: str) -> bool:
    return bool(_OBJECT.match(text, _skip_gap(text, 0)))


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


def left_out(path: Path, lines: Sequence[int], what: str) -> str:
    rows = f"{len(lines):,} row{'s' * (len(lines) > 1)}"
    return f"{path}: Left out {rows} with {what}, the first on line {lines[0]}."


def explain(error: ValueError) -> str:
    """What is wrong with a row, in a sentence or a few."""
    return (
        describe_problems(error.errors())[0] if isinstance(error, ValidationError) else str(error)
    )


def _skip_gap(text: str, start: int) -> int:
    gap = _BETWEEN_VALUES.match(text, start)
    return gap.end() if gap else start


def read_text_or_workbook(path: Path, *, what: str, max_bytes: int) -> str:
    """A workbook's sheet comes as CSV text."""
    data = read_bytes(path, what=what, max_bytes=max_bytes)
    if data.startswith(b"PK\x03\x04"):
        return _sheet_as_csv(data, f"{what} {path}", max_bytes)
    return decode_text(data, what=f"{what} {path}", max_bytes=max_bytes)


def table_rows(text: str, path: Path, is_header: IsHeader, columns: str) -> Rows:
    """Rows by column name. The header shows the delimiter, and `columns` says what it needs."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text)
    for number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER + 1), start=1):
        readings = {each: _cells_of(line[:10_000], each) for each in (_ONE_COLUMN, *_DELIMITERS)}
        for delimiter, cells in sorted(readings.items(), key=lambda each: -len(each[1])):
            if is_header([column_name(cell) for cell in cells if not cell.endswith(("?", "!"))]):
                return _rows_below(lines, number, cells, delimiter, path)
    raise ConfigurationError(
        f"{path} has no header with {columns}. At most {MAX_LINES_ABOVE_HEADER} lines may be "
        "above it."
    )


def refuse_fence(text: str) -> None:
    if _FENCE.fullmatch(text.strip()):
        raise ValueError("This is a Markdown code fence. Remove it, and the one that matches it.")


def _cells_of(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _rows_below(
    lines: io.StringIO, above: int, header: list[str], delimiter: str, path: Path
) -> Rows:
    names = [column_name(cell) for cell in header]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise ConfigurationError(f"{path}, line {above}: Two columns are named `{twice}`.")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells[len(header) :]):
                raise ValueError(
                    f"There are {len(cells)} cells under {len(header)} columns. "
                    f"Put quotes round any cell that contains {delimiter!r}."
                )
            # A spreadsheet writes every cell of a row, so this one was typed as a remark.
            is_comment = len(cells) == 1 < len(header) and _COMMENT.match(cells[0])
            # Joining files leaves their headers among the rows.
            if any(cells) and not is_comment and cells != header:
                refuse_fence("".join(cells))
                yield line, dict(zip(names, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error:
        raise ConfigurationError(
            f"{path}, line {line}: A quote that opens in this row is not closed at the end of its "
            'cell. Close it, and write any quote inside the cell twice, as in "say ""hi""".'
        ) from None
    except ValueError as error:
        raise ConfigurationError(f"{path}, line {line}: {error}") from None


def _sheet_as_csv(data: bytes, what: str, max_bytes: int) -> str:
    import openpyxl  # slow to import

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(each.file_size for each in archive.infolist()) > max_bytes:
                raise _too_large(what, max_bytes)
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers misstate them
            if text := _as_csv(sheet.iter_rows(values_only=True), what, max_bytes):
                sheets[sheet.title] = text
    except ConfigurationError:
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise ConfigurationError(
            f"The {what} is an archive, and no Excel workbook that can be read. Export it as CSV."
        ) from error
    if len(sheets) > 1:
        raise ConfigurationError(
            f"The {what} has several sheets: {', '.join(map(repr, islice(sheets, 10)))}. Export "
            "the one that you mean as CSV."
        )
    return "".join(sheets.values())


def _as_csv(rows: Iterator[Sequence[object]], what: str, max_bytes: int) -> str:
    """Empty if the sheet is."""
    text, has_values = io.StringIO(), False
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for number, row in enumerate(rows):
        is_wide = any(cell is not None for cell in row[MAX_SHEET_COLUMNS:])
        if text.tell() > max_bytes or number >= MAX_SHEET_ROWS or is_wide:
            raise _too_large(what, max_bytes)
        writer.writerow(row[:MAX_SHEET_COLUMNS])
        has_values = has_values or any(cell is not None for cell in row)
    return text.getvalue() if has_values else ""


def _too_large(what: str, max_bytes: int) -> ConfigurationError:
    return ConfigurationError(
        f"The {what} is larger than the limit of {max_bytes:,} bytes once it is unpacked, or has "
        f"more than {MAX_SHEET_COLUMNS} columns. Export what is needed as CSV."
    )
