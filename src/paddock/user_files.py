"""Reads text files as people really save them: any BOM, line ending or common encoding."""

import os
from pathlib import Path

from paddock.errors import ConfigurationError


def read_bytes(path: Path, *, what: str, max_bytes: int) -> bytes:
    """`what` names the file in errors, as in "key file"."""
    try:
        with path.open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, f"{what} {path}", max_bytes)
            data = file.read(max_bytes + 1)  # a pipe has no size
    except OSError as error:
        raise ConfigurationError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    _check_size(len(data), f"{what} {path}", max_bytes)
    return data


def read_text(path: Path, *, what: str, max_bytes: int) -> str:
    """The file's text with `\\n` line ends."""
    data = read_bytes(path, what=what, max_bytes=max_bytes)
    return decode_text(data, what=f"{what} {path}", max_bytes=max_bytes)


def decode_text(data: bytes, *, what: str, max_bytes: int) -> str:
    """As `read_text`, for bytes that came another way, such as through a pipe."""
    import chardet  # slow to import

    _check_size(len(data), what, max_bytes)
    found = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=max_bytes)
    try:
        # It names no encoding for text with control characters, such as a terminal's colours.
        text = data.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ConfigurationError(
            f"The {what} is not text in a known encoding, or holds a NUL character. If it is a "
            "document or an archive, export it as plain text. Otherwise save it as UTF-8."
        )
    # Joining files leaves marks at the starts of lines, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _check_size(size: int, what: str, max_bytes: int) -> None:
    if size > max_bytes:
        raise ConfigurationError(f"The {what} is larger than the limit of {max_bytes:,} bytes.")
