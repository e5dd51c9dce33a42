"""The stress check: a few full-size requests under a submission's recipe, before any user's."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddock.backends.protocol import Backend, result_of
from paddock.character.best_of import reply
from paddock.errors import PaddockError, StressCheckError
from paddock.spec.character import (
    MAX_CONVERSATION_CHARACTERS,
    Conversation,
    GenerationParams,
    Recipe,
)
from paddock.spec.deployment import ModelInfo
from paddock.spec.progress import Progress
from paddock.spec.records import StressReport
from paddock.spec.requests import EmbedRequest, Request, RerankRequest

REQUEST_SECONDS = 600.0
PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
_WORDS = (
    *("the", "a", "of", "and", "to", "in", "was", "she", "he", "they", "we", "you", "with", "but"),
    *("door", "night", "river", "house", "light", "road", "letter", "garden", "voice", "morning"),
    *("said", "saw", "found", "left", "heard", "took", "old", "small", "quiet", "cold", "again"),
)


class NoAnswerError(StressCheckError):
    """A request ran out of time."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    input_tokens: int


@dataclass(frozen=True)
class Workload:
    backend: Backend
    reward_model: Backend | None
    recipe: Recipe  # with both token limits set

    @property
    def params(self) -> GenerationParams:
        return self.recipe.generation_params

    async def time_one(self) -> Timing:
        conversation = _distinct_conversation(self.recipe)
        began = time.perf_counter()
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                answer = await reply(
                    self.backend, self.reward_model, self.recipe, conversation, full_length=True
                )
        except TimeoutError:
            raise NoAnswerError(
                f"No answer in {REQUEST_SECONDS:g} s. Use a smaller model, or lower best_of, "
                "max_input_tokens or max_output_tokens."
            ) from None
        return Timing(time.perf_counter() - began, answer.input_tokens)


@dataclass(frozen=True)
class RetrievalWorkload:
    """One text that fills the context of an embedding model or a reranker."""

    backend: Backend
    info: ModelInfo
    params = GenerationParams(best_of=1)

    async def time_one(self) -> Timing:
        text = " ".join(random.choices(_WORDS, k=self.info.max_context))
        request: Request[Any] = EmbedRequest(inputs=(text,))
        if self.info.kind == "reranker":
            request = RerankRequest(query="the old house", documents=(text,))
        began = time.perf_counter()
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                answer = await result_of(self.backend, request)
        except TimeoutError:
            raise NoAnswerError(
                f"No answer in {REQUEST_SECONDS:g} s. Use a smaller model, or lower max_context."
            ) from None
        return Timing(time.perf_counter() - began, answer.prompt_tokens)


def _distinct_conversation(recipe: Recipe) -> Conversation:
    """Too long, so that it is cut to the limit, and random, so that no prefix of it is cached."""
    words = random.choices(_WORDS, k=recipe.generation_params.max_input_tokens or 0)
    text = " ".join(words)[: MAX_CONVERSATION_CHARACTERS // 3]
    # A memory fills the input exactly, but a formatter may leave it out.
    has_memory = recipe.formatter is None or "{memory}" in recipe.formatter.memory_template
    return Conversation(memory=text).followed_by("user", "Go on." if has_memory else text)


async def stress_check(
    workload: Workload | RetrievalWorkload,
    requests: int,
    progress: Callable[[Progress], Awaitable[None]],
) -> StressReport:
    timings: list[Timing] = []
    failures: list[str] = []
    for done in range(requests):
        await progress(Progress(task="stress check", done=done, total=requests))
        try:
            timings.append(await workload.time_one())
        except PaddockError as error:
            failures.append(error.message)
            if isinstance(error, NoAnswerError):
                break  # the rest would keep the user waiting as long again, for the same verdict
    await progress(Progress(task="stress check", done=requests, total=requests))
    return report_of(workload.params, timings, failures)


def report_of(
    params: GenerationParams, timings: Sequence[Timing], failures: Sequence[str]
) -> StressReport:
    seconds = [timing.seconds for timing in timings]
    values = np.percentile(seconds, PERCENTILES).tolist() if seconds else None
    return StressReport(
        requests=len(timings) + len(failures),
        input_tokens=max((timing.input_tokens for timing in timings), default=None),
        output_tokens=params.max_output_tokens or 0,
        best_of=params.best_of,
        failures=tuple(failures),
        mean=sum(seconds) / len(seconds) if seconds else None,
        percentiles=dict(zip(PERCENTILES, values, strict=True)) if values else None,
    )


def summary(report: StressReport) -> list[str]:
    failed = len(report.failures)
    counts = f"stress check: {report.requests - failed} passed, {failed} failed"
    if report.percentiles is None:
        return [counts]
    ranks = ", ".join(f"p{rank} {report.percentiles[rank]:.2f}" for rank in (50, 90, 99))
    size = f"{report.input_tokens:,} tokens in"
    size += f", {report.best_of} x {report.output_tokens} out" if report.output_tokens else ""
    return [f"{counts} ({size})", f"seconds a request: mean {report.mean:.2f}, {ranks}"]


def require_pass(report: StressReport, max_latency: float | None) -> None:
    if report.failures:
        raise StressCheckError(
            f"{len(report.failures)} of {report.requests} stress-check requests failed. "
            f"The first: {report.failures[0]}"
        )
    if max_latency and report.percentiles and report.percentiles[90] > max_latency:
        raise StressCheckError(
            f"The stress check's 90th percentile is {report.percentiles[90]:.3g} s, and the "
            f"server's --max-latency is {max_latency:g} s. Use a smaller model, or lower best_of, "
            "max_input_tokens or max_output_tokens."
        )
