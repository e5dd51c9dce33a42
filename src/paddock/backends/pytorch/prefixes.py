"""The states of recent prompts, kept for the requests that begin the same way."""

from collections.abc import Sequence

from paddock.backends.pytorch.runner import State

_MAX_STATES = 64  # a recurrent model's state is large, however short its text


class PrefixCache:
    """Every state in it, and every one that it gives out, ends at the end of a block."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._states: list[State] = []  # the least recently used first
        self.tokens = 0

    def find(self, tokens: Sequence[int]) -> State:
        """A state of the longest start of `tokens` that is known."""
        best = max(self._states, key=lambda state: self._usable(state, tokens), default=None)
        if best is None or not (length := self._usable(best, tokens)):
            return State()
        self._states.remove(best)
        self._states.append(best)
        return best.fork(length)

    def add(self, state: State) -> None:
        tokens = state.rows[0]
        if not tokens or any(self._usable(each, tokens) == len(tokens) for each in self._states):
            return
        others = [each for each in self._states if self._usable(state, each.rows[0]) < each.length]
        self._states = [*others[1 - _MAX_STATES :], state.fork()]
        self.tokens = sum(each.length for each in self._states)

    def shrink_to(self, tokens: int) -> None:
        while self.tokens > tokens:
            self.tokens -= self._states.pop(0).length

    def _usable(self, state: State, tokens: Sequence[int]) -> int:
        length = shared_length([state.rows[0], tokens], self._block_tokens)
        return length if length == state.length or state.can_rewind else 0


def shared_length(texts: Sequence[Sequence[int]], block_tokens: int) -> int:
    """In whole blocks."""
    first, length = texts[0], 0
    while len(block := first[length : length + block_tokens]) == block_tokens and all(
        text[length : length + block_tokens] == block for text in texts
    ):
        length += block_tokens
    return length
