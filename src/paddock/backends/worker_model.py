"""What every `TokenModel` that runs jobs on a `Worker` has in common."""

from collections.abc import Sequence
from typing import Generic

from paddock.engine.adapter import Adapter
from paddock.engine.jobs import Classification, Generation, Job, Result, Scoring
from paddock.engine.worker import EngineType, Worker
from paddock.spec.tokens import NextTokenQuery, NextTokenScores, TokenEvent, TokenRequest


class WorkerModel(Generic[EngineType]):
    def __init__(self, worker: Worker[EngineType], pad_id: object) -> None:
        self._worker, self._pad_id = worker, pad_id
        self._adapter: Adapter | None = None

    def generate(self, request: TokenRequest) -> "_Stream[EngineType]":
        job = Generation(request)
        job.adapter = self._adapter
        return _Stream(self._worker, job)

    async def score(
        self, queries: Sequence[NextTokenQuery], cache_salt: str = ""
    ) -> list[NextTokenScores]:
        return await self._one_result(Scoring(queries, cache_salt))

    async def classify(
        self, prompts: Sequence[Sequence[int]], cache_salt: str = ""
    ) -> list[tuple[float, ...]]:
        unpadded = [_without_padding(ids, self._pad_id) for ids in prompts]
        return await self._one_result(Classification(unpadded, cache_salt))

    def close(self) -> None:
        self._worker.close()

    async def _one_result(self, job: Job[Result]) -> Result:
        job.adapter = self._adapter
        mailbox = self._worker.submit(job)
        try:
            return (await mailbox.receive())[0]
        finally:
            self._worker.cancel(job)


def _without_padding(ids: Sequence[int], pad_id: object) -> Sequence[int]:
    """A classifier was trained to be read at its last token that is not padding."""
    return ids[: next((i for i in reversed(range(len(ids))) if ids[i] != pad_id), 0) + 1]


class _Stream(Generic[EngineType]):
    def __init__(self, worker: Worker[EngineType], job: Generation) -> None:
        self._worker, self._job = worker, job
        self._mailbox = worker.submit(job)

    async def receive(self) -> Sequence[TokenEvent]:
        return await self._mailbox.receive()

    def finish(self, candidate: int) -> None:
        self._worker.call(lambda: self._worker.engine.end(self._job.sequences[candidate]))

    def close(self) -> None:
        self._worker.cancel(self._job)
