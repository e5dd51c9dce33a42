"""Paddock quantizes, serves and ranks chat models. The names here are its client's."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paddock.client import Client
    from paddock.errors import PaddockError
    from paddock.spec.character import Conversation
    from paddock.spec.decisions import Decision
    from paddock.spec.people import KeyRecord, NewKey
    from paddock.spec.records import SubmissionRecord, SubmissionSummary
    from paddock.spec.replies import ChatReply, Health, ModelCard, SharedDecisions
    from paddock.spec.submission import Submission

__all__ = [
    "ChatReply",
    "Client",
    "Conversation",
    "Decision",
    "Health",
    "KeyRecord",
    "ModelCard",
    "NewKey",
    "PaddockError",
    "SharedDecisions",
    "Submission",
    "SubmissionRecord",
    "SubmissionSummary",
]

# Imported on first use, since every command and every replica imports this file.
_HOMES = {
    "ChatReply": "paddock.spec.replies",
    "Client": "paddock.client",
    "Conversation": "paddock.spec.character",
    "Decision": "paddock.spec.decisions",
    "Health": "paddock.spec.replies",
    "KeyRecord": "paddock.spec.people",
    "ModelCard": "paddock.spec.replies",
    "NewKey": "paddock.spec.people",
    "PaddockError": "paddock.errors",
    "SharedDecisions": "paddock.spec.replies",
    "Submission": "paddock.spec.submission",
    "SubmissionRecord": "paddock.spec.records",
    "SubmissionSummary": "paddock.spec.records",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'paddock' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
