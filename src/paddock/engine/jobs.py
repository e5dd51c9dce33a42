"""What requests do with their logits: draw tokens, or read off probabilities."""

import secrets
from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np

from paddock.engine._kernels import top_k
from paddock.engine.sampler import Sampler
from paddock.engine.scheduler import Sequence
from paddock.engine.tensors import Floats
from paddock.spec.tokens import (
    NextTokenQuery,
    NextTokenScores,
    PromptRead,
    ScoredToken,
    TokenDrawn,
    TokenEvent,
    TokenRequest,
)

Result = TypeVar("Result")


class Job(ABC, Generic[Result]):
    """One request's sequences. It is done when it has none left."""

    def __init__(self) -> None:
        self.results: list[Result] = []  # for the job's owner to take
        self.error: Exception | None = None
        self.longest = 0  # the most tokens that one of its sequences will need in the cache

    @abstractmethod
    def start(self) -> abc.Sequence[Sequence]: ...

    @abstractmethod
    def read(self, sequence: Sequence, logits: Floats) -> abc.Sequence[Sequence]:
        """Take the logits from `sequence.first_output` on, and return any sequences to add.

        Appending a token to `sequence` keeps it going.
        """


@dataclass(slots=True)
class _Candidate:
    index: int
    sampler: Sampler


class Generation(Job[TokenEvent]):
    def __init__(self, request: TokenRequest) -> None:
        super().__init__()
        # The last token drawn is never computed.
        self.longest = len(request.prompt_ids) + request.max_tokens - 1
        self.sequences: list[Sequence] = []  # by candidate
        self._request = request
        self._candidates: dict[Sequence, _Candidate] = {}
        self._prompt_scores: list[ScoredToken] = []
        self._has_reported_prompt = False

    def start(self) -> abc.Sequence[Sequence]:
        if self._request.score_prompt and len(self._request.prompt_ids) > 1:
            return [Sequence(list(self._request.prompt_ids[:-1]), first_output=0)]
        return self._start_candidates()

    def read(self, sequence: Sequence, logits: Floats) -> abc.Sequence[Sequence]:
        if sequence in self._candidates:
            self._draw(sequence, logits[0])
            return ()
        self._score_prompt(logits)
        return () if sequence.pending else self._start_candidates()

    def _score_prompt(self, logits: Floats) -> None:
        following = self._request.prompt_ids[len(self._prompt_scores) + 1 :]
        top = self._request.top_logprobs or 0
        self._prompt_scores += (
            _scored(token, row, top) for token, row in zip(following, logits, strict=False)
        )

    def _start_candidates(self) -> abc.Sequence[Sequence]:
        request = self._request
        if self._prompt_scores or request.max_tokens == 0:
            self._report_prompt(cached_tokens=0)
        if request.max_tokens == 0:
            self.results += (TokenDrawn(i, None, "length") for i in range(request.candidates))
            return ()
        seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        for index in range(request.candidates):
            constraint = request.new_constraint() if request.new_constraint else None
            sampler = Sampler(request.sampling, seed, index, request.prompt_ids, constraint)
            sequence = Sequence(list(request.prompt_ids), len(request.prompt_ids) - 1)
            self.sequences.append(sequence)
            self._candidates[sequence] = _Candidate(index, sampler)
        return self.sequences

    def _report_prompt(self, cached_tokens: int) -> None:
        self._has_reported_prompt = True
        self.results.append(PromptRead(cached_tokens, tuple(self._prompt_scores)))

    def _draw(self, sequence: Sequence, logits: Floats) -> None:
        request, candidate = self._request, self._candidates[sequence]
        if not self._has_reported_prompt:
            self._report_prompt(self.sequences[0].cached_tokens or 0)
        token = candidate.sampler.draw(logits)
        reason: Literal["stop", "length"] | None = None
        if token in request.stop_ids:
            reason = "stop"
        elif len(sequence.tokens) >= self.longest:
            reason = "length"
        else:
            sequence.tokens.append(token)
        top = request.top_logprobs
        scored = ScoredToken(token) if top is None else _scored(token, logits, top)
        self.results.append(TokenDrawn(candidate.index, scored, reason))


class Scoring(Job[list[NextTokenScores]]):
    """Its one result has the scores of every query."""

    def __init__(self, queries: abc.Sequence[NextTokenQuery]) -> None:
        super().__init__()
        self.longest = max(len(query.prompt_ids) for query in queries)
        self._queries = {
            Sequence(list(query.prompt_ids), len(query.prompt_ids) - 1): query for query in queries
        }
        self._scores: dict[Sequence, NextTokenScores] = {}

    def start(self) -> abc.Sequence[Sequence]:
        return list(self._queries)

    def read(self, sequence: Sequence, logits: Floats) -> abc.Sequence[Sequence]:
        row, ids = logits[0], list(self._queries[sequence].token_ids)
        logprobs = row[ids].astype(np.float64) - _log_sum_exp(row)
        cached_tokens = sequence.cached_tokens or 0
        self._scores[sequence] = NextTokenScores(tuple(logprobs.tolist()), cached_tokens)
        if len(self._scores) == len(self._queries):
            self.results.append([self._scores[each] for each in self._queries])
        return ()


def _log_sum_exp(logits: Floats) -> float:
    largest = logits.max()
    return float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))


def _scored(token: int, logits: Floats, top: int) -> ScoredToken:
    normaliser = _log_sum_exp(logits)
    best = tuple((int(each), float(logits[each]) - normaliser) for each in top_k(logits, top))
    return ScoredToken(token, float(logits[token]) - normaliser, best)
