"""Splits a reply into text and tool calls as it arrives.

The grammar has already made the calls well formed, so this only has to find their edges.
"""

import secrets

from paddock.spec.events import ToolCallDelta
from paddock.text.call_formats import CallFormat
from paddock.text.grammar import ToolChoice
from paddock.text.stops import StopScanner, StopStrings


class CallSyntax:
    """The text that leads up to each tool's arguments. Shared by a request's candidates."""

    def __init__(self, form: CallFormat, choice: ToolChoice, *, follows_text: bool) -> None:
        names = [tool.name for tool in choice.tools]
        self.form = form
        self.required = choice.required
        self.follows_text = follows_text and form.follows_text
        self.first_heads = {form.first_head(name): name for name in names}
        self.later_heads = {f"{form.between or ''}{name}{form.middle}": name for name in names}
        self.first = StopStrings(self.first_heads)
        self.later = StopStrings(self.later_heads)


class CallParser:
    def __init__(self, syntax: CallSyntax) -> None:
        self.calls = 0
        self._syntax = syntax
        self._head: StopScanner | None = StopScanner(syntax.first)  # None: no call can come now
        self._arguments: _ObjectScanner | None = None

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        content = ""
        deltas: list[ToolCallDelta] = []
        while text:
            if self._head is None:
                return content + text, deltas
            if self._arguments is not None:
                piece, text = self._arguments.feed(text)
                if piece:
                    deltas.append(ToolCallDelta(index=self.calls - 1, arguments=piece))
                if self._arguments.closed:
                    self._arguments, self._head = None, StopScanner(self._syntax.later)
                continue
            passed, text = self._head.feed(text), self._head.rest
            if self.calls == 0:
                content += passed
            if content and self.calls == 0 and not self._syntax.follows_text:
                text = self._head.flush() + (self._head.matched or "") + text
                self._head = None
            elif self._head.matched is not None:
                deltas.append(self._begin_call(self._head.matched))
        return content, deltas

    def flush(self) -> str:
        """Held text that never became a call. A call cut off before its name is dropped."""
        held = self._head.flush() if self._head is not None and self.calls == 0 else ""
        return "" if self._syntax.required or held.startswith(self._syntax.form.trigger) else held

    def _begin_call(self, head: str) -> ToolCallDelta:
        heads = self._syntax.later_heads if self.calls else self._syntax.first_heads
        self._arguments = _ObjectScanner()
        self.calls += 1
        call_id = f"call_{secrets.token_hex(12)}"
        return ToolCallDelta(index=self.calls - 1, id=call_id, name=heads[head])


class _ObjectScanner:
    """Finds the end of one JSON object."""

    def __init__(self) -> None:
        self.closed = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def feed(self, text: str) -> tuple[str, str]:
        """Returns the part of `text` inside the object, and the part after it."""
        if self._depth == 0:
            text = text.lstrip()
        for place, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.closed = True
                    return text[: place + 1], text[place + 1 :]
        return text, ""
