"""The built-in, model-written text. What calibrates a model is never used to measure it."""

import re
from importlib.resources import files

from paddock.spec.requests import ChatPrompt, Message

_ROLE_LINE = re.compile(r"^\[(system|user|assistant)\]\n", re.MULTILINE)


def measurement_texts() -> list[str | ChatPrompt]:
    """Chat and prose in turn, each a little over 512 tokens."""
    return _read("measurement")


def calibration_texts() -> list[str | ChatPrompt]:
    """Chat, role-play, prose, code and numbers, each a little over 512 tokens."""
    return _read("calibration")


def _read(purpose: str) -> list[str | ChatPrompt]:
    paths = (files("paddock.prepare") / "texts" / purpose).iterdir()
    pieces = {path.name: path for path in paths if path.name.endswith(".txt")}
    return [_parse(pieces[name].read_text("utf-8")) for name in sorted(pieces)]


def _parse(text: str) -> str | ChatPrompt:
    prose, *turns = _ROLE_LINE.split(text)
    if not turns:
        return prose.strip()
    messages = (
        Message.model_validate({"role": role, "content": content.strip()})
        for role, content in zip(turns[::2], turns[1::2], strict=True)
    )
    return ChatPrompt(messages=tuple(messages))
