"""Splits a reply into its thought and its answer as it arrives."""

from typing import NamedTuple, Protocol

from paddock.text.stops import StopScanner, StopStrings
from paddock.text.thought_formats import ReplyStart


class Split(NamedTuple):
    thought: str = ""
    answer: str = ""


class ThoughtParser(Protocol):
    """However the text is cut into pieces, the joined results are the same."""

    @property
    def is_thinking(self) -> bool: ...

    @property
    def undecided(self) -> int:
        """How many of the last characters are held back, and may yet be part of the answer."""

    def feed(self, text: str) -> Split: ...

    def feed_special(self, spelling: str) -> Split | None:
        """For a special token. None if it is no marker here, and so was not taken."""

    def flush(self, *, is_cut: bool = False) -> Split:
        """`is_cut`: the reply ran out of tokens, perhaps in the middle of a marker."""


class Trimmer:
    """Drops the whitespace at both ends of text that arrives in pieces."""

    def __init__(self) -> None:
        self._gap: str | None = None  # None: no text yet

    def feed(self, text: str) -> str:
        text = text.lstrip() if self._gap is None else self._gap + text
        if not text:
            return ""
        body = text.rstrip()
        self._gap = text[len(body) :]
        return body

    def start_paragraph(self) -> None:
        if self._gap is not None:
            self._gap = "\n\n"


class MarkerParser:
    """For a thought between two markers.

    Only a reply's beginning can open one in plain text, so an answer may talk about the markers.
    """

    def __init__(self, start: ReplyStart) -> None:
        self._form = start.form
        self._closings = StopStrings(start.form.closings)
        self._closing = StopScanner(self._closings)
        self._trimmer = Trimmer()
        self._expects_thought = start.expects_thought
        self._held = ""
        self._opening_token = ""  # a special token that has begun an opening
        self._answer_end: str | None = None  # the tag that will close the answer
        self._read = self._in_thought if start.place == "in thought" else self._before_thought

    @property
    def is_thinking(self) -> bool:
        return self._read == self._in_thought

    @property
    def undecided(self) -> int:
        return len(self._held)

    def feed(self, text: str) -> Split:
        text, self._held = self._held + text, ""
        return self._read(text)

    def feed_special(self, spelling: str) -> Split | None:
        form = self._form
        if self.is_thinking:
            return self.feed(spelling) if spelling in form.closings else None
        if spelling in (form.answer_tags or ()):
            return self.feed(spelling)
        if form.openings[0].startswith(spelling):  # as a token, it can mean nothing else
            self._held, self._opening_token, self._read = "", spelling, self._before_thought
            return self.feed(spelling)
        if self._held.strip() == self._answer_end:
            self._held = ""
        return None

    def flush(self, *, is_cut: bool = False) -> Split:
        if self.is_thinking:
            return Split(thought=self._trimmer.feed(self._closing.flush()))
        held, self._held = self._held, ""
        is_marker = self._expects_thought or self._read != self._before_thought
        is_bare_tag = held.strip() in (self._answer_end, self._opening_token or None)
        return Split() if is_bare_tag or (is_cut and is_marker) else Split(answer=held)

    def _before_thought(self, text: str) -> Split:
        body = text.lstrip()
        opening = next((each for each in self._form.openings if body.startswith(each)), None)
        if opening is None and any(each.startswith(body) for each in self._form.openings):
            self._held = text
            return Split()
        if not (opening := opening or self._opening_token):
            self._read = self._in_answer
            return self._read(text)
        self._closing, self._read = StopScanner(self._closings), self._in_thought
        self._trimmer.start_paragraph()
        return self._read(body.removeprefix(opening))

    def _in_thought(self, text: str) -> Split:
        thought = self._trimmer.feed(self._closing.feed(text))
        if self._closing.matched is None:
            return Split(thought)
        self._read = self._after_thought
        return Split(thought, self._read(self._closing.rest).answer)

    def _after_thought(self, text: str) -> Split:
        text, closings = text.lstrip(), self._form.closings
        while again := next(filter(text.startswith, closings), None):  # as SmolLM3 may write
            text = text.removeprefix(again).lstrip()
        if any(closing.startswith(text) for closing in closings):
            self._held = text
            return Split()
        if self._form.answer_tags and self._answer_end is None:
            opening, closing = self._form.answer_tags
            if text.startswith(opening):
                text, self._answer_end = text.removeprefix(opening).lstrip(), closing
            elif opening.startswith(text):
                self._held, text = text, ""
        if not text:
            return Split()
        self._read = self._in_answer
        return self._read(text)

    def _in_answer(self, text: str) -> Split:
        if self._answer_end is not None:  # it counts only as the reply's last words
            before, found, after = text.rpartition(self._answer_end[0])
            tag = found + after
            may_close = self._answer_end.startswith(tag) or tag.rstrip() == self._answer_end
            end = len((before if found and may_close else text).rstrip())
            text, self._held = text[:end], text[end:]
        return Split(answer=text)
