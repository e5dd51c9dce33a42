"""Paddock quantizes, serves and ranks chat models. The names here are its client's."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paddock.client import Client
    from paddock.errors import PaddockError
    from paddock.spec.decisions import Decision
    from paddock.spec.replies import Health, ModelCard, SharedDecisions

__all__ = ["Client", "Decision", "Health", "ModelCard", "PaddockError", "SharedDecisions"]

# Imported on first use, since every command and every replica imports this file.
_HOMES = {
    "Client": "paddock.client",
    "Decision": "paddock.spec.decisions",
    "Health": "paddock.spec.replies",
    "ModelCard": "paddock.spec.replies",
    "PaddockError": "paddock.errors",
    "SharedDecisions": "paddock.spec.replies",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'paddock' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
