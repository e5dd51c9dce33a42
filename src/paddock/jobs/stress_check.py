"""The stress check: a few full-size requests, before any user's."""

import asyncio
import math
import random
import time
from contextlib import aclosing

import numpy as np

from paddock.backends.protocol import Backend
from paddock.errors import PaddockError, StressCheckError
from paddock.spec.base import Record
from paddock.spec.deployment import BackendStatus
from paddock.spec.preparation import Progress, ReportProgress
from paddock.spec.requests import GenerateRequest, TokenPrompt
from paddock.spec.sampling import Sampling

PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
REQUEST_SECONDS = 600.0


class Workload(Record):
    """The defaults are those of a submission's generation parameters."""

    input_tokens: int = 1024
    output_tokens: int = 64
    best_of: int = 8
    sampling: Sampling = Sampling(top_k=40)

    def shrunk_to_fit(self, status: BackendStatus) -> "Workload":
        """The largest like it that fits the context and, all candidates at once, the KV cache."""
        info, pages = status.info, max(status.load.kv_pages_total, 1)
        page_tokens = max(info.kv_capacity_tokens // pages, 1)
        room = min(info.max_context, info.kv_capacity_tokens)
        output = min(self.output_tokens, room // 2)
        # A candidate has pages of its own for its output, and a copy of the prompt's last page.
        own_pages = math.ceil(output / page_tokens) + 1
        best_of = max(min(self.best_of, pages // 2 // own_pages), 1)
        if best_of > 1:
            room = min(room, (pages - best_of * own_pages) * page_tokens + output)
        return Workload(
            input_tokens=min(self.input_tokens, room - output),
            output_tokens=output,
            best_of=best_of,
            sampling=self.sampling,
        )


class StressReport(Record):
    """Times are in seconds, over the requests that succeeded; None when none did."""

    workload: Workload
    requests: int
    failures: tuple[str, ...]
    mean: float | None
    percentiles: dict[int, float] | None

    @classmethod
    def of(cls, workload: Workload, seconds: list[float], failures: list[str]) -> "StressReport":
        values = np.percentile(seconds, PERCENTILES).tolist() if seconds else None
        return cls(
            workload=workload,
            requests=len(seconds) + len(failures),
            failures=tuple(failures),
            mean=sum(seconds) / len(seconds) if seconds else None,
            percentiles=dict(zip(PERCENTILES, values, strict=True)) if values else None,
        )

    def raise_on_failure(self) -> None:
        if self.failures:
            raise StressCheckError(
                f"{len(self.failures)} of {self.requests} stress-check requests failed. "
                f"The first: {self.failures[0]}"
            )


async def stress_check(
    backend: Backend, workload: Workload, requests: int, progress: ReportProgress
) -> StressReport:
    status = await backend.status()
    workload = workload.shrunk_to_fit(status)
    seconds: list[float] = []
    failures: list[str] = []
    for done in range(requests):
        progress(Progress(task="stress check", done=done, total=requests))
        try:
            seconds.append(await _time(backend, _request(workload, status.info.vocabulary_size)))
        except PaddockError as error:
            failures.append(error.message)
        except TimeoutError:
            failures.append(
                f"No answer in {REQUEST_SECONDS:g} s. "
                "Use a smaller model, or skip the check with --stress-requests 0."
            )
            break  # the rest would keep the user waiting as long again, for the same verdict
    progress(Progress(task="stress check", done=requests, total=requests))
    return StressReport.of(workload, seconds, failures)


def _request(workload: Workload, vocabulary_size: int) -> GenerateRequest:
    # Random ids have an exact length, need no chat template, and never hit the prefix cache.
    ids = random.choices(range(vocabulary_size), k=workload.input_tokens)
    return GenerateRequest(
        prompt=TokenPrompt(token_ids=tuple(ids)),
        sampling=workload.sampling,
        candidates=workload.best_of,
        max_tokens=workload.output_tokens,
        ignore_eos=True,
        stream=False,
    )


async def _time(backend: Backend, request: GenerateRequest) -> float:
    start = time.perf_counter()
    async with asyncio.timeout(REQUEST_SECONDS), aclosing(backend.generate(request)) as events:
        async for _ in events:
            pass
    return time.perf_counter() - start
