"""Runs a request's prompts on a deployment, from admission to the last token."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

from paddock.api.exchange import Exchange
from paddock.errors import ContextLengthError
from paddock.fleet.deployment import Deployment
from paddock.spec.events import Delta, Event, Finished
from paddock.spec.requests import GenerateRequest

NumberedDeltas = AsyncGenerator[tuple[int, Delta], None]


@dataclass(frozen=True, slots=True)
class Generation:
    """Its choices are numbered through all the prompts' candidates, in order."""

    deployment: Deployment
    requests: Sequence[GenerateRequest]
    exchange: Exchange
    shrink_to_fit: bool = False  # `max_tokens` is a default, and not what the caller asked for

    @property
    def choices(self) -> int:
        return sum(request.candidates for request in self.requests)

    @asynccontextmanager
    async def run(self) -> AsyncIterator[NumberedDeltas]:
        """Any refusal is raised on entering. Leaving cancels what is left and frees the slot."""
        with self.deployment.admit():
            async with AsyncExitStack() as stack:
                streams = [await self._start(request, stack) for request in self.requests]
                yield await stack.enter_async_context(aclosing(self._deltas(streams)))

    async def _start(self, request: GenerateRequest, stack: AsyncExitStack) -> AsyncIterator[Event]:
        events = self.deployment.backend.generate(request)
        stack.push_async_callback(events.aclose)
        try:
            await anext(events)  # `Started`
        except ContextLengthError:
            if not self.shrink_to_fit or request.max_tokens is None:
                raise
            return await self._start(request.model_copy(update={"max_tokens": None}), stack)
        return events

    async def _deltas(self, streams: Sequence[AsyncIterator[Event]]) -> NumberedDeltas:
        # The prompts all run at once; only their reading takes turns.
        first_choice = 0
        for request, events in zip(self.requests, streams, strict=True):
            async for event in events:
                if isinstance(event, Delta):
                    yield first_choice + event.candidate, event
                elif isinstance(event, Finished):
                    self._count(event)
            first_choice += request.candidates

    def _count(self, finished: Finished) -> None:
        exchange = self.exchange
        exchange.prompt_tokens += finished.prompt_tokens
        exchange.cached_tokens += finished.cached_tokens
        exchange.completion_tokens += finished.completion_tokens
        if exchange.first_token_seconds is None:
            exchange.first_token_seconds = finished.first_token_seconds
