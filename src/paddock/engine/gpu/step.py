"""Describes a step to the kernels, in one array of integers that stays where it is.

A captured graph cannot be given new arguments, so all that changes between steps is written here.
The array starts with tables that have an entry for each row. After those come lists of any length,
found by their offsets: each sequence's pages, attention's tasks and the delta rule's runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from paddock.engine._kernels import PAGE_TOKENS
from paddock.engine.cache.cache import CacheShape, pool_of
from paddock.engine.executor import Pool, Segment
from paddock.engine.graph import Attention, DeltaRule, Graph

SPAN_TOKENS = 4 * PAGE_TOKENS
# A longer segment has enough queries to fill the card without a task for each span.
_LONGEST_SPLIT_SEGMENT = 16
_MOST_FOLDS_PER_SEQUENCE = 32


@dataclass(frozen=True)
class StepLimits:
    tokens: int
    sequences: int  # and outputs; at most `tokens`
    context: int

    @classmethod
    def usual(cls, context: int) -> Self:
        """By arithmetic, an H100 runs such a step of a 24B model in under 0.2 s."""
        return cls(2048, 256, context)

    @property
    def folds(self) -> int:
        """One for each row, and those of the rows whose spans are tasks of their own."""
        spans = min(-(-self.context // SPAN_TOKENS), _MOST_FOLDS_PER_SEQUENCE)
        return self.tokens + self.sequences * spans


class Reach(NamedTuple):
    """Layers of attention that are alike in this share their tasks."""

    pool: Pool
    window: int
    group: int  # query heads to a KV head
    queries: int  # in one task, at most

    @classmethod
    def of(cls, op: Attention, cache: CacheShape, limits: StepLimits) -> Self:
        # Two folds of that many queries must fit a program's registers.
        queries = 64 if op.cache.head_dim <= 128 else 32 if op.cache.head_dim <= 256 else 16
        window = min(op.cache.window or limits.context, limits.context)
        return cls(pool_of(op.cache, cache.window), window, op.heads // op.cache.heads, queries)


class Task(NamedTuple):
    """Queries that read the same pages. They are counted by row, and then by head in the group."""

    first_query: int
    end_query: int
    pages: int  # the offset of a list of them
    first_key: int
    end_key: int
    fold: int  # added to a row's base, it says where the result goes


class Run(NamedTuple):
    """A segment, for the delta rule. A save is the end of some rows, and a state to write there."""

    first_row: int
    position: int
    state: int
    first_save: int
    end_save: int


class StepLayout:
    """`tables` says where each lies in the array. One named "... bounds" holds a list's offsets."""

    def __init__(self, graph: Graph, cache: CacheShape, limits: StepLimits) -> None:
        self._cache, self._limits = cache, limits
        attentions = (op for op in graph.ops if isinstance(op, Attention))
        self._reaches = list(dict.fromkeys(Reach.of(op, cache, limits) for op in attentions))
        self._pools = list(dict.fromkeys(reach.pool for reach in self._reaches))
        self._has_states = any(isinstance(op, DeltaRule) for op in graph.ops)

        by_row: list[Any] = ["ids", "positions", "long texts", "outputs", "first rows", "states"]
        by_row += (("places", pool) for pool in self._pools)
        small: list[Any] = ["live rows", "run bounds"]
        for reach in self._reaches:
            by_row += ((name, reach) for name in ("fold bases", "first folds", "fold counts"))
            small.append(("task bounds", reach))
        sizes = dict.fromkeys(small, 4) | dict.fromkeys(by_row, -(-limits.tokens // 4) * 4)
        ends = list(accumulate(sizes.values()))
        self.tables = {
            name: slice(end - size, end)
            for (name, size), end in zip(sizes.items(), ends, strict=True)
        }
        self._lists_start = ends[-1]
        pages = len(self._pools) * limits.sequences * -(-limits.context // PAGE_TOKENS)
        tasks = sum(limits.folds * -(-reach.group // reach.queries) for reach in self._reaches)
        runs = limits.sequences * (len(Run._fields) + 2) + 2 * limits.tokens
        self.size = self._lists_start + pages + tasks * len(Task._fields) + runs

    def describe(self, token_ids: Sequence[int], segments: Sequence[Segment]) -> NDArray[np.int32]:
        """As much of the array as the step uses. Rows past its own store and attend to nothing."""
        step = _Step(self.tables, self._lists_start, segments)
        self._check(step, token_ids)
        step.put("live rows", [len(token_ids)])
        step.put("ids", token_ids)
        step.put("positions", step.positions)
        step.put_by_segment("long texts", [each.is_long for each in segments])
        ends = zip(segments, step.first_rows[1:], strict=True)
        step.put("outputs", [row for each, end in ends for row in range(end - each.outputs, end)])
        for pool in self._pools:
            offsets = self._add_pages(step, pool)
            for reach in self._reaches:
                if reach.pool is pool:
                    self._add_tasks(step, reach, offsets)
        if self._has_states:
            self._add_runs(step)
        return np.concatenate(step.parts)

    def _check(self, step: "_Step", token_ids: Sequence[int]) -> None:
        """Nothing on the card would stop a kernel from reaching outside its arrays."""
        limits, rows = self._limits, len(step.positions)
        wanted = max(len(step.segments), sum(each.outputs for each in step.segments))
        if rows != len(token_ids) or rows > limits.tokens or wanted > limits.sequences:
            raise ValueError("the step has too many rows")
        _check_within(step.positions, limits.context, "a position is outside the context")

    def _add_pages(self, step: "_Step", pool: Pool) -> list[int]:
        """Lists each segment's pages, and returns the lists' offsets."""
        counts = [-(-(each.start + each.length) // PAGE_TOKENS) for each in step.segments]
        own = (each.pages if pool is Pool.PAGES else each.window_pages for each in step.segments)
        lists = (pages[:count] for pages, count in zip(own, counts, strict=True))
        pages = np.fromiter(chain.from_iterable(lists), np.int32, sum(counts))
        _check_within(pages, self._cache.slots[pool], "a page is outside the cache")
        starts = np.array([0, *accumulate(counts)][:-1], np.intp)
        index, slot = np.divmod(step.positions, PAGE_TOKENS)
        places = pages[starts.repeat(step.lengths) + index] * PAGE_TOKENS + slot
        step.put(("places", pool), places, padding=-1)
        offsets: list[int] = (starts + step.append(pages)[0]).tolist()
        return offsets

    def _add_tasks(self, step: "_Step", reach: Reach, offsets: list[int]) -> None:
        spare = self._limits.folds - len(step.positions)
        readers: list[_Readers] = []
        latest: dict[int, _Readers] = {}  # for each span
        first_spans, fold_counts = [], []
        for segment, row, pages in zip(step.segments, step.first_rows, offsets, strict=False):
            first_key, end = (
                max(0, segment.start + 1 - reach.window),
                segment.start + segment.length,
            )
            spans = range(first_key // SPAN_TOKENS, -(-end // SPAN_TOKENS))
            extra = segment.length * (len(spans) - 1)
            if segment.length > _LONGEST_SPLIT_SEGMENT or extra > spare:
                readers.append(_Readers(row, row + segment.length, pages, first_key, end))
                first_spans.append(0)
                fold_counts.append(1)
                continue
            spare -= extra
            first_spans.append(spans.start)
            fold_counts.append(len(spans))
            for span in spans:
                span_end = (span + 1) * SPAN_TOKENS
                start = max(first_key, span_end - SPAN_TOKENS)
                # A full page stands for the whole text up to its end.
                text = (
                    segment.pages[span_end // PAGE_TOKENS - 1] if span_end <= segment.start else -1
                )
                last = latest.get(span)
                if last and last.end_row == row and last.text == text != -1:
                    last.end_row += segment.length
                    if start < last.first_key:  # only it still holds the pages that far back
                        last.first_key, last.pages = start, pages
                else:
                    latest[span] = _Readers(
                        row, row + segment.length, pages, start, min(end, span_end), span, text
                    )
                    readers.append(latest[span])

        counts = np.array(fold_counts, np.intp).repeat(step.lengths)
        firsts = counts.cumsum() - counts
        step.put(("fold counts", reach), counts)
        step.put(("first folds", reach), firsts)
        step.put(
            ("fold bases", reach), firsts - np.array(first_spans, np.intp).repeat(step.lengths)
        )
        positions = step.positions.tolist()
        tasks = [task for each in readers for task in each.tasks(reach, positions)]
        tasks.sort(key=lambda task: task.first_key - task.end_key)  # so that none starts too late
        step.put(("task bounds", reach), step.append(list(chain.from_iterable(tasks))))

    def _add_runs(self, step: "_Step") -> None:
        step.put_by_segment("first rows", step.first_rows[:-1])
        step.put_by_segment("states", [each.state for each in step.segments])
        runs: list[int] = []
        for segment, row in zip(step.segments, step.first_rows, strict=False):
            saves = np.array(
                [*sorted(segment.snapshots), (segment.start + segment.length, segment.state)]
            )
            _check_within(saves[:, 1], self._cache.states, "a state is outside the cache")
            saves[:, 0] += row - segment.start
            runs += Run(row, segment.start, segment.state, *step.append(saves.ravel()))
        step.put("run bounds", step.append(runs))


@dataclass(slots=True)
class _Readers:
    """Neighbouring rows that read the same keys."""

    first_row: int
    end_row: int
    pages: int
    first_key: int
    end_key: int
    fold: int = 0
    text: int = -1

    def tasks(self, reach: Reach, positions: list[int]) -> Iterator[Task]:
        end_query = self.end_row * reach.group
        for first in range(self.first_row * reach.group, end_query, reach.queries):
            end = min(first + reach.queries, end_query)
            own = positions[first // reach.group : (end - 1) // reach.group + 1]
            first_key = max(self.first_key, min(own) + 1 - reach.window)
            yield Task(
                first, end, self.pages, first_key, min(self.end_key, max(own) + 1), self.fold
            )


class _Step:
    """The array, while it is being written."""

    def __init__(self, tables: dict[Any, slice], size: int, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.lengths = np.array([each.length for each in segments], np.intp)
        self.first_rows = [0, *accumulate(each.length for each in segments)]  # and the last's end
        shifts = [each.start - row for each, row in zip(segments, self.first_rows, strict=False)]
        self.positions = np.arange(self.first_rows[-1]) + np.array(shifts, np.intp).repeat(
            self.lengths
        )
        self.parts = [np.zeros(size, np.int32)]
        self._tables, self._size = tables, size

    def put(self, name: object, values: Sequence[int] | NDArray[Any], padding: int = 0) -> None:
        table = self.parts[0][self._tables[name]]
        table[: len(values)], table[len(values) :] = values, padding

    def put_by_segment(self, name: str, values: Sequence[int]) -> None:
        self.put(name, np.array(values, np.int32).repeat(self.lengths))

    def append(self, values: Sequence[int] | NDArray[Any]) -> tuple[int, int]:
        """Adds a list, and returns the offsets of its start and its end."""
        self.parts.append(np.asarray(values, np.int32))
        self._size += len(values)
        return self._size - len(values), self._size


def _check_within(values: NDArray[Any], end: int, problem: str) -> None:
    if len(values) and not 0 <= values.min() <= values.max() < end:
        raise ValueError(problem)
