"""Splits a reply into text and tool calls as it arrives.

The grammar has already made the calls well formed, so this only has to find their edges.
"""

import secrets

from paddock.spec.events import ToolCallDelta
from paddock.text.arguments import ArgumentParser, arguments_of
from paddock.text.call_formats import CallFormat
from paddock.text.stops import StopScanner, StopStrings
from paddock.text.tool_choice import ToolChoice


class CallSyntax:
    """The calls that a reply may make, as they are written. Shared by a request's candidates."""

    def __init__(self, form: CallFormat, choice: ToolChoice, *, follows_text: bool) -> None:
        self.form = form
        self.required = choice.required
        self.parallel = choice.parallel and form.between is not None
        self.follows_text = follows_text and form.follows_text
        self.arguments = {tool.name: arguments_of(tool, form) for tool in choice.tools}
        # One name may begin another, so a head runs on to whatever follows the name.
        self.first_argument = "" if form.middle else "{"
        tails = {name: name + form.middle + self.first_argument for name in self.arguments}
        self.first_heads = {
            trigger + form.opening + tail: name
            for name, tail in tails.items()
            for trigger in form.triggers
        }
        self.later_heads = {(form.between or "") + tail: name for name, tail in tails.items()}
        self.first = StopStrings(self.first_heads)
        self.later = StopStrings(self.later_heads)


class CallParser:
    def __init__(self, syntax: CallSyntax) -> None:
        self.calls = 0
        self._syntax = syntax
        self._head: StopScanner | None = StopScanner(syntax.first)  # None: no call can come now
        self._arguments: ArgumentParser | None = None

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
                text = self._syntax.first_argument + text
        return content, deltas

    def flush(self) -> str:
        """Held text that never became a call. A call cut off before its name is dropped."""
        held = self._head.flush() if self._head is not None and self.calls == 0 else ""
        return "" if self._syntax.required or held.startswith(self._syntax.form.triggers) else held

    def _begin_call(self, head: str) -> ToolCallDelta:
        heads = self._syntax.later_heads if self.calls else self._syntax.first_heads
        self._arguments = self._syntax.arguments[heads[head]].parser()
        self.calls += 1
        return ToolCallDelta(index=self.calls - 1, id=new_call_id(), name=heads[head])


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
