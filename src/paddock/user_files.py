"""Reads text files as people really save them: any BOM, line ending or common encoding."""

import codecs
import contextlib
import os
import re
from pathlib import Path

from paddock.errors import ConfigurationError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A short text fits several code pages about equally well. The first of these then wins.
_CODE_PAGES = (
    *("cp1252", "cp1251", "cp1250", "cp932", "cp949", "gb18030", "cp950"),
    *("cp1253", "cp1254", "cp1255", "cp1256", "mac_roman", "cp850"),
)
_CHAOS_MARGIN = 0.05
_MOST_BYTES_PER_NUL = 16
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)


def read_text(path: Path, *, what: str, max_bytes: int) -> str:
    """The file's text with `\\n` line ends. `what` names the file in errors, as in "key file"."""
    try:
        with path.open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, f"{what} {path}", max_bytes)
            data = file.read(max_bytes + 1)  # a pipe has no size
    except OSError as error:
        raise ConfigurationError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    return decode_text(data, what=f"{what} {path}", max_bytes=max_bytes)


def decode_text(data: bytes, *, what: str, max_bytes: int) -> str:
    """As `read_text`, for bytes that came another way, such as through a pipe."""
    _check_size(len(data), what, max_bytes)
    text = None
    if encoding := _detect_encoding(data):
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode(encoding)
    if text is None or "\0" in text:
        cause = ", or holds a NUL character" if b"\0" in data else ""
        raise ConfigurationError(
            f"The {what} is not text in a known encoding{cause}. Save it as UTF-8."
        )
    # Joining files leaves marks at the starts of lines, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def without_fences(text: str) -> str:
    """Text that was pasted from Markdown. Its lines keep their numbers."""
    return _FENCE.sub("", text)


def _check_size(size: int, what: str, max_bytes: int) -> None:
    if size > max_bytes:
        raise ConfigurationError(f"The {what} is larger than the limit of {max_bytes:,} bytes.")


def _detect_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # In UTF-16 without a mark, ASCII characters have a zero high byte. A stray NUL is not that.
    if data.count(0) * _MOST_BYTES_PER_NUL > len(data):
        return "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        data.decode()
    except UnicodeDecodeError:
        return _guess_code_page(data)
    return "utf-8"


def _guess_code_page(data: bytes) -> str | None:
    from charset_normalizer import from_bytes  # slow to import, and rarely needed

    # Lines of plain ASCII say nothing about the code page, and would drown those that do.
    sample = b"\n".join(line for line in data.splitlines() if not line.isascii())
    matches = list(from_bytes(sample, cp_isolation=list(_CODE_PAGES)))
    least_chaos = min((match.chaos for match in matches), default=0.0)
    plausible = {
        name
        for match in matches
        if match.chaos <= least_chaos + _CHAOS_MARGIN
        for name in match.could_be_from_charset
    }
    return next((name for name in _CODE_PAGES if name in plausible), None)
