"""The ways in which models write tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    """A run of calls is `trigger opening NAME middle JSON (between NAME middle JSON)* ending`."""

    trigger: str  # once a model has written this, it is making a call
    opening: str
    middle: str
    between: str | None  # None: one call a turn
    ending: str
    follows_text: bool = True  # False: a reply is either text or calls
    id_length: int | None = None  # the template insists on call ids of this length

    def first_head(self, name: str) -> str:
        return self.trigger + self.opening + name + self.middle

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        bodies = [name + self.middle + json.dumps(data, ensure_ascii=False) for name, data in calls]
        return self.trigger + self.opening + (self.between or "").join(bodies) + self.ending


HERMES = CallFormat(
    trigger="<tool_call>",
    opening='\n{"name": "',
    middle='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    ending="}\n</tool_call>",
)
MISTRAL_LISTS = tuple(
    CallFormat("[TOOL_CALLS]", opening, '", "arguments": ', '}, {"name": "', "}]", id_length=9)
    for opening in ('[{"name": "', ' [{"name": "')
)
MISTRAL_ARGS = CallFormat("[TOOL_CALLS]", "", "[ARGS]", "[TOOL_CALLS]", "", id_length=9)
LLAMA = CallFormat('{"name": "', "", '", "parameters": ', None, "}", follows_text=False)

KNOWN_FORMATS = (HERMES, *MISTRAL_LISTS, MISTRAL_ARGS, LLAMA)
