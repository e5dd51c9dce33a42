"""Decides what each step computes. It handles ids, never tensors.

There is no prefill phase and no fork operation. Every sequence catches up with its own tokens
under one budget, starting from whatever the prefix tree has. A sequence whose next tokens are
being computed for another one waits for them. So candidates, questions on one state and
unrelated requests all share text in the same way.
"""

from collections import deque
from collections.abc import Reversible
from dataclasses import dataclass, field

from paddock.engine.prefix_tree import Match, PrefixTree

# Sharing fewer tokens than this is not worth a step's delay.
_WORTH_WAITING_TOKENS = 16


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    first_output: int  # logits are still wanted from this position on
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # found in the tree when it first ran

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


@dataclass(frozen=True, slots=True)
class Chunk:
    sequence: Sequence
    start: int
    end: int

    @property
    def outputs(self) -> int:
        return max(0, self.end - self.sequence.first_output)


@dataclass(slots=True)
class Batch:
    budget: int
    copies: list[tuple[int, int]] = field(default_factory=list)  # pages to copy first, in order
    chunks: list[Chunk] = field(default_factory=list)

    def take(self, sequence: Sequence) -> None:
        if count := min(sequence.pending, self.budget):
            self.chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
            self.budget -= count


class Scheduler:
    """First come, first served. Every sequence added must fit the pool on its own."""

    def __init__(self, tree: PrefixTree, step_tokens: int) -> None:
        self.tree = tree
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._step_tokens = step_tokens
        # Half of every step stays free for prompts.
        self._max_running = max(1, step_tokens // 2)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def add_forks(self, sequences: Reversible[Sequence]) -> None:
        """They belong to a request whose turn has come, and whose pages are still here."""
        self.waiting.extendleft(reversed(sequences))

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.tree.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def schedule(self) -> Batch:
        batch = Batch(self._step_tokens)
        self._grow_running()
        # Replies in progress go first, so that a long prompt never stalls them.
        for sequence in sorted(self.running, key=lambda sequence: sequence.pending > 1):
            batch.take(sequence)
        self._admit_waiting(batch)
        # Attention reads a page once for all its readers, if they are neighbours.
        batch.chunks.sort(key=lambda chunk: chunk.sequence.pages)
        return batch

    def commit(self, chunk: Chunk) -> None:
        """Record a computed chunk, and offer its pages to other sequences."""
        sequence, size = chunk.sequence, self.tree.page_tokens
        sequence.computed, pages = chunk.end, sequence.pages
        for index in range(chunk.start // size, self._pages_for(chunk.end)):
            tokens = sequence.tokens[index * size : min(chunk.end, (index + 1) * size)]
            previous = pages[index - 1] if index else None
            pages[index] = self.tree.publish(previous, pages[index], tokens)

    def _grow_running(self) -> None:
        """Find a page for each new token. The youngest gives way, so the oldest always ends."""
        for sequence in list(self.running):
            while sequence.pages and len(sequence.pages) < self._pages_for(len(sequence.tokens)):
                if self.tree.available():
                    sequence.pages.append(self.tree.allocate())
                else:
                    youngest = self.running[-1]
                    self.remove(youngest)
                    self.waiting.appendleft(youngest)
                    self.preemptions += 1

    def _admit_waiting(self, batch: Batch) -> None:
        held: list[Sequence] = []
        while self.waiting and batch.budget and len(self.running) < self._max_running:
            sequence = self.waiting[0]
            match = self.tree.match(sequence.tokens, sequence.first_output)
            if self._is_being_computed(sequence, match.length + _WORTH_WAITING_TOKENS):
                held.append(self.waiting.popleft())
                continue
            needed = self._pages_for(len(sequence.tokens)) - len(match.pages)
            if needed > self.tree.available(keeping=match.pages):
                break  # nothing overtakes it, or small requests could starve a large one
            self._start(self.waiting.popleft(), match, needed, batch)
        self.waiting.extendleft(reversed(held))

    def _is_being_computed(self, sequence: Sequence, length: int) -> bool:
        if length > sequence.first_output:
            return False
        prefix = sequence.tokens[:length]
        return any(
            other.computed < length <= len(other.tokens) and other.tokens[:length] == prefix
            for other in self.running
        )

    def _start(self, sequence: Sequence, match: Match, new_pages: int, batch: Batch) -> None:
        self.tree.retain(match.pages)
        sequence.pages = match.pages + [self.tree.allocate() for _ in range(new_pages)]
        if match.partial_page is not None:
            batch.copies.append((match.partial_page, sequence.pages[len(match.pages)]))
        sequence.computed = match.length
        if sequence.cached_tokens is None:
            sequence.cached_tokens = match.length
        self.running.append(sequence)
        batch.take(sequence)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.tree.page_tokens)
