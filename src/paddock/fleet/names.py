"""What a model's name stands for."""

import re
from pathlib import Path

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def local_folder(model: str) -> Path | None:
    """The folder that a model's name stands for, or None for a Hub id."""
    try:
        path = Path(model).expanduser()
        return path.resolve() if path.is_dir() else None
    except (OSError, RuntimeError):  # not a usable path; the download stage says what is wrong
        return None


def is_hub_id(model: str) -> bool:
    """It has that form, and is not also the name of a folder here."""
    return _HUB_ID.fullmatch(model) is not None and local_folder(model) is None
