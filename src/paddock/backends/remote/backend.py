"""The `openai` backend: a model on a server that already runs."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from paddock.backends.devices import MB
from paddock.backends.limits import cannot_answer
from paddock.backends.remote.bodies import Call, write_call
from paddock.backends.remote.candidate import RemoteCandidate
from paddock.backends.remote.client import ApiClient, Fanout, Timeouts, candidate_seed
from paddock.backends.remote.decisions import RemoteDecisions
from paddock.backends.remote.replies import Chunk, Usage
from paddock.backends.remote.survey import ServerTraits, survey
from paddock.engine.cache.budget import DEFAULT_CONTEXT
from paddock.errors import ConfigurationError, InvalidRequestError
from paddock.spec.deployment import (
    BackendStatus,
    Capabilities,
    EngineOptions,
    Load,
    ModelInfo,
    RemoteModel,
)
from paddock.spec.events import (
    DecideResult,
    Delta,
    Event,
    Finished,
    FinishReason,
)
from paddock.spec.requests import ClassifyRequest, DecideRequest, GenerateRequest, Request

_PROCESS_BYTES = 100 * MB
_FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "eos": "stop",
    "length": "length",
    "tool_calls": "tool_calls",
}


class RemoteBackend:
    """Making one blocks while it asks the server what it can do."""

    def __init__(self, remote: RemoteModel, options: EngineOptions, timeouts: Timeouts) -> None:
        if options.deterministic:
            raise ConfigurationError(
                "A remote server's answers may not repeat exactly. Leave --deterministic out, or "
                "let Paddock run the model."
            )
        self._model = remote.model
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
            self._server = thread.submit(asyncio.run, _survey(remote, timeouts)).result()
        self._client = _connect(remote, timeouts)
        self._info = _describe(remote, self._server, options)
        self._decisions = RemoteDecisions(self._client, remote.model, self._server, self._info)
        self._running = 0

    def call(self, request: Request[Any]) -> AsyncGenerator[Any, None]:
        match request:
            case GenerateRequest():
                return self._generate(request)
            case DecideRequest():
                return self._decide(request)
            case ClassifyRequest():
                raise InvalidRequestError(
                    "A remote model cannot be a reward model. Name a sequence classifier.",
                    param="reward_model",
                )
        raise cannot_answer(request, self._info)

    async def status(self) -> BackendStatus:
        return BackendStatus(info=self._info, load=Load(running_sequences=self._running))

    async def close(self) -> None:
        await self._client.close()

    async def _generate(self, request: GenerateRequest) -> AsyncGenerator[Event, None]:
        arrived, first_token_seconds = time.perf_counter(), None
        call = await asyncio.to_thread(write_call, request, self._model, self._server, self._info)
        counts: dict[int, tuple[Usage, int]] = {}
        sources = (self._candidate(call, request, i, counts) for i in range(request.candidates))
        with self._counted(request.candidates), closing(Fanout(sources)) as fanout:
            deltas = await fanout.receive()  # so that the server's refusal comes before `Started`
            yield call.started
            while deltas:
                for delta in deltas:
                    if not delta.is_empty:
                        first_token_seconds = first_token_seconds or time.perf_counter() - arrived
                        yield delta
                deltas = await fanout.receive()
        usages, reasoning_tokens = zip(*counts.values(), strict=True)
        yield Finished(
            prompt_tokens=counts[0][0].prompt_tokens,
            cached_tokens=min(self._server.cached_tokens(u, request.cache_salt) for u in usages),
            completion_tokens=sum(usage.completion_tokens for usage in usages),
            reasoning_tokens=sum(reasoning_tokens),
            first_token_seconds=first_token_seconds,
        )

    async def _decide(self, request: DecideRequest) -> AsyncGenerator[DecideResult, None]:
        with self._counted(len(request.questions)):
            result = await self._decisions.decide(request)
        yield result

    async def _candidate(
        self, call: Call, request: GenerateRequest, index: int, counts: dict[int, tuple[Usage, int]]
    ) -> AsyncGenerator[Delta, None]:
        seed = request.sampling.seed
        body = call.body if seed is None else {**call.body, "seed": candidate_seed(seed, index)}
        candidate = RemoteCandidate(index, call, request.top_logprobs)
        usage, has_finished = None, False
        async with aclosing(self._client.stream(call.path, body, Chunk)) as chunks:
            async for chunk in chunks:
                usage = chunk.usage or usage
                if has_finished or not chunk.choices:
                    continue
                choice = chunk.choices[0]
                delta = candidate.read(choice, self._finish_reason(choice.finish_reason))
                has_finished = delta.finish_reason is not None
                if candidate.has_hit_stop:
                    yield delta
                    break  # hanging up stops the server
                if delta.finish_reason == "stop" and (demand := call.unmet_demand(candidate.text)):
                    raise self._client.fault(f"was asked for {demand}, and sent plain text")
                yield delta
        if not has_finished:
            raise self._client.fault("ended its answer without finishing it")
        counts[index] = candidate.usage(usage)

    def _finish_reason(self, reason: str | None) -> FinishReason | None:
        if reason == "content_filter":
            raise InvalidRequestError("This model's server withheld the reply by its own filter.")
        if reason and reason not in _FINISH_REASONS:
            raise self._client.fault(f"gave up on its answer ({reason!r:.40})")
        return _FINISH_REASONS.get(reason or "")

    @contextmanager
    def _counted(self, sequences: int) -> Iterator[None]:
        self._running += sequences
        try:
            yield
        finally:
            self._running -= sequences


def _connect(remote: RemoteModel, timeouts: Timeouts) -> ApiClient:
    key = remote.api_key.get_secret_value() if remote.api_key else ""
    return ApiClient(f"The server at {urlsplit(remote.url).netloc}", remote.url, timeouts, key=key)


async def _survey(remote: RemoteModel, timeouts: Timeouts) -> ServerTraits:
    client = _connect(remote, timeouts)
    try:
        return await survey(client, remote.model)
    finally:
        await client.close()


def _describe(remote: RemoteModel, server: ServerTraits, options: EngineOptions) -> ModelInfo:
    listed, warnings = server.listed, []
    stated = listed.max_model_len or listed.context_length or listed.meta.n_ctx
    context = min(filter(None, (stated, options.max_context)), default=DEFAULT_CONTEXT)
    if not (stated or options.max_context):
        warnings.append(
            f"The server does not state its context, so {context} tokens is assumed. "
            "Give the true figure as --max-context."
        )
    if not server.counts_tokens:
        warnings.append("The server reports no usage, so token counts are estimates.")
    if "top_k" not in server.dialect.extensions:
        warnings.append("The server has no top_k, so character chat goes without its default one.")
    if "ignore_eos" not in server.dialect.extensions:
        warnings.append("The server ends replies when it likes, so profiles may use shorter ones.")
    return ModelInfo(
        backend="openai",
        architecture="unknown",
        parameters=listed.meta.n_params,
        quantization="unknown",
        device=f"remote ({urlsplit(remote.url).netloc})",
        memory_bytes=_PROCESS_BYTES,
        max_context=context,
        kv_capacity_tokens=context,
        vocabulary_size=0,
        capabilities=Capabilities(
            logprobs=server.top_logprobs > 0,
            raw_completion=server.has_completions,
            constrained_output=server.has_schemas,
            deterministic=False,
        ),
        warnings=tuple(warnings),
    )
