"""Drafts from a smaller model with the same tokens.

It draws with the very numbers that the large model will use, so the two agree at any temperature
about as often as their distributions do.
"""

from collections import abc

from paddock.engine.engine import Engine
from paddock.engine.jobs import Generation, Job
from paddock.engine.sampler import Sampler
from paddock.engine.sequence import Sequence
from paddock.engine.tensors import Floats

MOST_TOKENS = 7
_FIRST_CHANCE = 0.7
_LEARNING_RATE = 0.02
_FORGIVENESS = 0.001  # a step, or after a bad stretch it would never be asked again


class _Guessing(Job[int]):
    def __init__(self, sequence: Sequence, sampler: Sampler, count: int) -> None:
        super().__init__()
        self.longest = len(sequence.tokens) + count - 1
        self._own = Sequence(
            sequence.tokens.copy(), len(sequence.tokens) - 1, cache_salt=sequence.cache_salt
        )
        self._sampler = sampler

    def start(self) -> abc.Sequence[Sequence]:
        return [self._own]

    def read(self, sequence: Sequence, logits: Floats) -> abc.Sequence[Sequence]:
        self.results.append(self._sampler.draw(logits[0]))
        if len(sequence.tokens) < self.longest:
            sequence.tokens.append(self.results[-1])
        return ()


class SmallModel:
    """Its engine's prefix cache carries a text from one round to the next."""

    def __init__(self, engine: Engine, max_context: int) -> None:
        self._engine = engine
        self._longest = min(max_context, engine.capacity_tokens) - MOST_TOKENS
        self._chance = _FIRST_CHANCE
        self._guesses: dict[Sequence, tuple[int, list[int]]] = {}  # with the length before them

    def odds(self, sequence: Sequence) -> list[float]:
        length, guesses = self._guesses.pop(sequence, (0, []))
        for guess, token in zip(guesses, sequence.tokens[length:] if guesses else (), strict=False):
            self._chance += _LEARNING_RATE * ((guess == token) - self._chance)
            if guess != token:
                break
        self._chance += _FORGIVENESS * (_FIRST_CHANCE - self._chance)
        if len(sequence.tokens) > self._longest or self._engine.has_other_tokens(sequence):
            return []
        return [self._chance**count for count in range(1, MOST_TOKENS + 1)]

    def propose(
        self, counts: abc.Mapping[Sequence, int], jobs: abc.Mapping[Sequence, Generation]
    ) -> list[list[int]]:
        """A long prompt is read over several rounds, which meanwhile give no tokens."""
        own = {
            each: _Guessing(each, jobs[each].sampler_for_drafts(each), counts[each])
            for each in counts
        }
        for job in own.values():
            self._engine.add(job)
        # By the engine's own count: on a card, one call queues a step and the next finishes it.
        last_step = self._engine.steps + max(counts.values()) + 1
        while not self._engine.is_idle and self._engine.steps < last_step:
            self._engine.step()
        for sequence, job in own.items():
            self._engine.cancel(job)
            self._guesses[sequence] = len(sequence.tokens), job.results
        return [job.results for job in own.values()]

    def forget(self, sequence: Sequence) -> None:
        self._guesses.pop(sequence, None)
