"""Fits a conversation into a number of tokens: the prompt goes, then history, then memory.

The user's newest message always stays. Only if it is too long by itself does it lose its beginning.

A window that slid with every turn would change the input's beginning each time, and nothing could
come from the prefix cache. So history may only be cut at certain places, a step apart and counted
from the first message. A longer chat has the same places, and keeps its cut until it outgrows it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

from paddock.errors import ContextLengthError
from paddock.spec.character import Dropped
from paddock.text.checks import check_formatted
from paddock.text.layouts import Layout
from paddock.text.script import Script

STEPS_PER_LIMIT = 4


class Ruler(Protocol):
    def count_input(self, script: Script) -> int:
        """The tokens of the whole input, exactly as the model would be given it."""

    def count_pieces(self, texts: Sequence[str]) -> list[int]:
        """Each text's tokens by itself. Joined texts may have a few more or fewer."""

    def offset(self, text: str, tokens: int) -> int:
        """How many characters the text's first `tokens` tokens cover."""


def truncate(script: Script, layout: Layout, ruler: Ruler, limit: int) -> tuple[Script, Dropped]:
    history = _History(script, layout, ruler)
    prompt_tokens, memory_tokens = ruler.count_pieces([script.prompt or "", script.memory or ""])

    def fits(excerpt: Script, estimate: int) -> bool:
        is_hopeless = estimate > 2 * limit + 256  # and perhaps very long, so not worth counting
        return not is_hopeless and ruler.count_input(excerpt) <= limit

    if fits(script, memory_tokens + prompt_tokens + history.tokens):
        return script, Dropped()

    newest = history.after(history.newest)
    if fits(replace(newest, memory=None), history.tokens - history.newest):
        beside, budget, deepest_cut = newest, limit, history.newest
    else:  # the message's ending and the memory's beginning share the room
        beside, deepest_cut = history.after(history.tokens), history.tokens
        budget = (limit + ruler.count_input(replace(beside, memory=None))) // 2
    memory, kept_tokens = _cut_memory(beside, ruler, min(budget, limit), memory_tokens)
    history.script = replace(history.script, memory=memory)

    # Beside a large memory the steps are smaller, so that one never takes most of the history.
    room = limit - ruler.count_input(history.after(history.tokens))
    step = max(1, min(limit // STEPS_PER_LIMIT, room // 2))
    cuts = [*(cut for cut in history.cuts(step) if cut < deepest_cut), deepest_cut]

    def fits_after(cut: int) -> bool:
        return fits(history.after(cut), kept_tokens + history.tokens - cut)

    # The pieces' counts give a guess, and counting whole inputs settles it.
    chosen = min(bisect_left(cuts, history.tokens - room), len(cuts) - 1)
    while chosen > 0 and fits_after(cuts[chosen - 1]):
        chosen -= 1
    while chosen < len(cuts) - 1 and not fits_after(cuts[chosen]):
        chosen += 1
    excerpt = history.after(cuts[chosen])
    if not fits_after(cuts[chosen]) or (script.lines and not excerpt.lines):
        raise ContextLengthError(
            f"max_input_tokens is {limit}, and the text around a message leaves no room for one. "
            "Raise max_input_tokens, or shorten the templates or the names.",
            param="max_input_tokens",
        )
    return excerpt, Dropped(
        prompt_tokens=prompt_tokens,
        history_tokens=cuts[chosen],
        messages=len(script.lines) - len(excerpt.lines),
        memory_tokens=memory_tokens - kept_tokens,
    )


def _cut_memory(script: Script, ruler: Ruler, limit: int, tokens: int) -> tuple[str | None, int]:
    """As much of the memory's beginning as lets the script fit, and its number of tokens."""
    memory = script.memory
    while memory is not None:
        if (excess := ruler.count_input(replace(script, memory=memory)) - limit) <= 0:
            return memory, tokens
        tokens -= excess
        memory = memory[: ruler.offset(memory, tokens)] if tokens > 0 else None
    return None, 0


class _History:
    """A script's lines on a scale of tokens. A cut is the number of tokens that come before it."""

    def __init__(self, script: Script, layout: Layout, ruler: Ruler) -> None:
        self.script = replace(script, prompt=None)
        self._layout = layout
        self._ruler = ruler
        written, characters = [], 0
        for line in script.lines:
            written.append(layout.write_line(script, line))
            check_formatted(characters := characters + len(written[-1]))
        counts = ruler.count_pieces(written)
        sizes = (count + layout.tokens_around_line for count in counts)
        *self._starts, self.tokens = accumulate(sizes, initial=0)
        users = [
            start for start, line in zip(self._starts, script.lines, strict=True) if line.from_user
        ]
        # The cut before the user's last message.
        self.newest = max(users or self._starts, default=0)

    def cuts(self, step: int) -> list[int]:
        """From nothing dropped to everything."""
        cuts = [0]
        if self._layout.keeps_messages_whole:
            starts = self._starts
            while (following := bisect_right(starts, cuts[-1])) < len(starts):
                furthest = bisect_right(starts, cuts[-1] + step) - 1
                cuts.append(starts[max(following, furthest)])
        # With whole messages these fall in the newest one, whose ending is better than nothing.
        return [*cuts, *range(cuts[-1] + step, self.tokens, step), self.tokens]

    def after(self, cut: int) -> Script:
        script = self.script
        if cut >= self.tokens:
            return replace(script, lines=())
        index = bisect_right(self._starts, cut) - 1
        first, rest = script.lines[index], script.lines[index + 1 :]
        inside, skipped = cut - self._starts[index], 0
        if inside and self._layout.keeps_messages_whole:
            first = first._replace(text=first.text[self._ruler.offset(first.text, inside) :])
        elif inside:
            skipped = self._ruler.offset(self._layout.write_line(script, first), inside)
        return replace(script, lines=(first, *rest), skipped_characters=skipped)
