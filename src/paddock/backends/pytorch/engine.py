"""Runs the native engine's jobs on a transformers model. It belongs to one thread.

A text is always computed in the same pieces: blocks at fixed positions, then the rest, with no
other text in the batch. Its logits therefore have the same bits whether or not its blocks were
cached, and whatever else is running. Only the candidates of one request are batched.
"""

import gc
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from paddock.backends.pytorch.runner import PrefixCache, Runner, State, shared_blocks
from paddock.engine.jobs import Job
from paddock.engine.sequence import Sequence
from paddock.engine.tensors import Floats
from paddock.errors import NumericalError, OutOfMemoryError

# The CPU's and Apple's allocators raise a plain RuntimeError.
_ALLOCATOR_MESSAGES = ("out of memory", "can't allocate memory")


@dataclass(eq=False)
class _Task:
    job: Job[Any]
    live: set[Sequence]
    passes: Iterator[None] = field(init=False)  # each item is one forward pass
    rows: int = 0  # how many sequences it has memory for; none until it is admitted
    is_drawing: bool = False


@dataclass(frozen=True)
class Limits:
    capacity_tokens: int
    block_tokens: int
    max_rows: int


class TorchEngine:
    """`release` gives the memory that no tensor holds back to the device."""

    def __init__(self, runner: Runner, limits: Limits, release: Callable[[], None]) -> None:
        self.prefixes = PrefixCache(limits.block_tokens)
        self.steps = 0
        self.peak_tokens = 0
        self._runner, self._limits, self._release = runner, limits, release
        self._tasks: list[_Task] = []  # oldest first; replaced, so that other threads can read it

    @property
    def is_idle(self) -> bool:
        return not self._tasks

    @property
    def reserved_tokens(self) -> int:
        return sum(task.rows * task.job.longest for task in self._tasks)

    def count_sequences(self, *, admitted: bool) -> int:
        return sum(len(task.live) for task in self._tasks if bool(task.rows) == admitted)

    def check_fits(self, job: Job[Any]) -> None:
        if job.longest > self._limits.capacity_tokens:
            raise OutOfMemoryError(
                f"The request needs KV memory for {job.longest} tokens, and there is room for "
                f"{self._limits.capacity_tokens} in all. Shorten it, or raise --kv-cache-mb."
            )

    def add(self, job: Job[Any]) -> None:
        if sequences := list(job.start()):
            task = _Task(job, set(sequences))
            task.passes = self._work(task, sequences)
            self._tasks = [*self._tasks, task]

    def end(self, sequence: Sequence) -> None:
        for task in self._tasks:
            task.live.discard(sequence)

    def cancel(self, job: Job[Any]) -> None:
        for task in [task for task in self._tasks if task.job is job]:
            self._remove(task)

    def step(self) -> list[Job[Any]]:
        """Every reply gains a token. Prompts are read in turn, so that each finds the last's."""
        self.steps += 1
        for task in self._tasks:
            if not task.rows and not self._reserve(task, 1):
                break  # nothing overtakes it, or small requests could starve a large one
        running = [task for task in self._tasks if task.rows]
        reading = [task for task in running if not task.is_drawing]
        due = [task for task in running if task.is_drawing] + reading[:1]
        for task in due:
            self._advance(task)
        return [task.job for task in due]

    def _advance(self, task: _Task) -> None:
        try:
            next(task.passes, None)
        except Exception as error:  # one job's fault must not reach the others
            if is_out_of_memory(error):
                task.job.error = OutOfMemoryError(
                    "The device ran out of memory on this request. Shorten it, ask for fewer "
                    "candidates, or lower --kv-cache-mb to leave more for the arithmetic."
                )
            elif isinstance(error, torch.AcceleratorError):
                raise  # the device is unusable until the process is replaced
            else:
                task.job.error = error
        if task.job.error or not task.live:
            self._remove(task)
        if isinstance(task.job.error, OutOfMemoryError):
            self.prefixes.shrink_to(0)
            gc.collect()
            self._release()

    def _remove(self, task: _Task) -> None:
        task.passes = iter(())  # which frees its tensors
        self._tasks = [each for each in self._tasks if each is not task]
        self._trim_prefixes()
        if self.is_idle:
            self._release()

    def _reserve(self, task: _Task, rows: int) -> int:
        """As many of `rows` as there is memory for."""
        task.rows = 0
        free = self._limits.capacity_tokens - self.reserved_tokens
        task.rows = min(rows, self._limits.max_rows, free // task.job.longest)
        self.peak_tokens = max(self.peak_tokens, self.reserved_tokens)
        self._trim_prefixes()
        return task.rows

    def _trim_prefixes(self) -> None:
        self.prefixes.shrink_to(self._limits.capacity_tokens - self.reserved_tokens)

    def _work(self, task: _Task, prompts: list[Sequence]) -> Iterator[None]:
        shared, cached = yield from self._read_shared(prompts)
        for place, prompt in enumerate(prompts):
            if place:
                yield
            prompt.cached_tokens = shared.length if place else cached
            state, length = shared.fork(), len(prompt.tokens)
            forks = yield from self._read_rest(task, prompt, state, length)
        del shared
        task.is_drawing = True
        waiting = [each for each in (prompt, *forks) if each in task.live]
        while waiting:
            rows = self._reserve(task, len(waiting))
            batch, waiting = waiting[:rows], waiting[rows:]
            own, state = state, state.fork() if waiting else State()
            yield from self._draw(task, batch, own)

    def _read_shared(self, prompts: list[Sequence]) -> Generator[None, None, tuple[State, int]]:
        """The blocks that all have in common. Returns them, and how much of that was cached."""
        if not self._runner.has_cache:
            return State(), 0
        size = self._limits.block_tokens
        starts = [prompt.tokens[: prompt.first_output] for prompt in prompts]
        tokens = starts[0][: shared_blocks(starts, size)]
        state = self.prefixes.find(tokens, prompts[0].cache_salt)
        cached = state.length
        for start in range(cached, len(tokens), size):
            self._runner.run(state, [tokens[start : start + size]], 1)
            yield
        self.prefixes.add(state, prompts[0].cache_salt)
        return state, cached

    def _read_rest(
        self, task: _Task, prompt: Sequence, state: State, length: int
    ) -> Generator[None, None, list[Sequence]]:
        size = self._limits.block_tokens if self._runner.has_cache else length
        while True:
            end = min(state.length + size, length)
            outputs = end - max(state.length, prompt.first_output)
            (logits,) = self._runner.run(
                state, [prompt.tokens[state.length : end]], max(outputs, 1)
            )
            forks = self._give(task, prompt, logits, end) if outputs > 0 else []
            if end == length:
                return forks
            yield

    def _draw(self, task: _Task, batch: list[Sequence], state: State) -> Iterator[None]:
        state.select([0] * len(batch))
        while True:
            yield
            kept = [row for row, sequence in enumerate(batch) if sequence in task.live]
            if not kept:
                return
            if len(kept) < len(batch):
                batch = [batch[row] for row in kept]
                state.select(kept)
            logits = self._runner.run(state, [sequence.tokens[-1:] for sequence in batch], 1)
            for sequence, own in zip(batch, logits, strict=True):
                self._give(task, sequence, own, state.length)

    def _give(self, task: _Task, sequence: Sequence, logits: Floats, end: int) -> list[Sequence]:
        if not np.isfinite(logits.max()):
            raise NumericalError(
                "The model's activations overflowed on this input. If it was saved in f16, "
                "use --quantization bf16. Otherwise the checkpoint is probably damaged."
            )
        sequence.computed = end
        forks = list(task.job.read(sequence, logits))
        sequence.first_output = end
        task.live.update(forks)
        if not sequence.pending:
            task.live.discard(sequence)
        return forks


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(m in str(error) for m in _ALLOCATOR_MESSAGES)
