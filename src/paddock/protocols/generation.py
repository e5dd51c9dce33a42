"""Runs a request in OpenAI's terms on its model, from admission to the last token."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import TypeVar, cast

from paddock.backends.limits import MAX_LOGPROBS
from paddock.character.best_of import ReplyEvent
from paddock.character.guard import guarded
from paddock.character.messages import conversation_of
from paddock.character.routes import answer, seed_for
from paddock.errors import ContextLengthError, InvalidRequestError
from paddock.fleet.deployment import Deployment
from paddock.fleet.fleet import Fleet
from paddock.http.routing import RequestState
from paddock.http.transcript import Transcript
from paddock.protocols.openai.chat_request import ChatRequest
from paddock.protocols.openai.parameters import CompletionRequest, Parameters
from paddock.spec.events import Delta, Event, Finished, Started
from paddock.spec.requests import GenerateRequest, TextPrompt
from paddock.spec.turns import TurnKind

CHARACTER_SUFFIX = ":character"  # after a model's name, it asks for the submission's best-of-N
# What a recipe settles, or best-of-N has no place for.
_NOT_FOR_CHARACTER = (
    *("n", "ignore_eos", "skip_special_tokens", "logprobs", "echo", "response_format"),
    *("tools", "functions", "chat_template_kwargs", "continue_final_message"),
    "add_generation_prompt",
)

Events = AsyncGenerator[ReplyEvent, None]
Body = TypeVar("Body", bound=Parameters)


def chat(fleet: Fleet, body: ChatRequest, state: RequestState) -> Events:
    """Any refusal comes before the one `Started`. Closing it cancels what is left."""
    model, body = _begin("chat", fleet, body, state)
    limit = body.max_completion_tokens or body.max_tokens
    if _asks_for_character(body):
        conversation = conversation_of([message.to_message() for message in body.messages])
        return answer(model, conversation, state, None, body.cache_salt, body.tuning(limit))
    filled = body.with_defaults(model.submission.openai_defaults)
    request = filled.to_request(model.submission.prompt_format)
    return _generate(model, [request], state, body.cache_salt, shrink_to_fit=not limit)


def complete(fleet: Fleet, body: CompletionRequest, state: RequestState) -> Events:
    model, body = _begin("completion", fleet, body, state)
    is_open = "max_tokens" not in body.model_fields_set
    if _asks_for_character(body):
        if len(body.prompt) > 1 or not isinstance(prompt := body.prompt[0], TextPrompt):
            raise InvalidRequestError(f"{CHARACTER_SUFFIX} takes one text.", param="prompt")
        tuning = body.tuning(None if is_open else body.max_tokens)
        return answer(model, prompt.text, state, None, body.cache_salt, tuning)
    requests = body.with_defaults(model.submission.openai_defaults).to_requests()
    return _generate(model, requests, state, body.cache_salt, shrink_to_fit=is_open)


def _begin(
    kind: TurnKind, fleet: Fleet, body: Body, state: RequestState
) -> tuple[Deployment, Body]:
    """The model that answers, and the request with its seed."""
    name = body.model and body.model.removesuffix(CHARACTER_SUFFIX)
    model = state.resolve(fleet, name, user=(user := body.user or body.safety_identifier))
    body = body.seeded(seed_for(model, body.sampling.seed))
    state.transcript = Transcript(kind, body, body.seed, user, body.metadata, body.store is True)
    return model, body


def _asks_for_character(body: Parameters) -> bool:
    if not (body.model and body.model.endswith(CHARACTER_SUFFIX)):
        return False
    fields = type(body).model_fields
    given = [n for n in _NOT_FOR_CHARACTER if n in fields and getattr(body, n) != fields[n].default]
    if getattr(body, "reasoning_effort", None) not in (None, "none"):
        given.append("reasoning_effort")
    if given:
        raise InvalidRequestError(
            f"With {CHARACTER_SUFFIX} the submission's recipe picks one plain reply, so "
            f"`{given[0]}` cannot apply. Leave it out, or drop {CHARACTER_SUFFIX} from the name.",
            param=given[0],
        )
    return True


async def _generate(
    deployment: Deployment,
    requests: Sequence[GenerateRequest],
    state: RequestState,
    cache_salt: str | None,
    *,
    shrink_to_fit: bool,
) -> AsyncGenerator[Started | Delta, None]:
    """Candidates are numbered through all the prompts, in order.

    `shrink_to_fit` says that `max_tokens` is a default, and not what the caller asked for.
    """

    async def start(request: GenerateRequest) -> tuple[Started, AsyncIterator[Event]]:
        events = await stack.enter_async_context(aclosing(admitted.backend.call(request)))
        try:
            return cast(Started, await anext(events)), events
        except ContextLengthError:
            if not shrink_to_fit or request.max_tokens is None:
                raise
            return await start(request.model_copy(update={"max_tokens": None}))

    async with AsyncExitStack() as stack:
        admitted = stack.enter_context(deployment.admit(state.caller, cache_salt))
        if guard := deployment.submission.guard:
            screen = await deployment.open_screen()
            requests = [each.model_copy(update={"stream": False}) for each in requests]
        streams, logprobs = [], 0
        for request in requests:
            started, events = await start(request)
            if guard:
                events = guarded(guard, screen, request, events, state.count_flagged)
            streams.append(events)
            if (logprobs := logprobs + _logprobs_to_hold(request, started)) > MAX_LOGPROBS:
                raise InvalidRequestError(
                    f"One response may hold {MAX_LOGPROBS:,} logprobs, alternatives included, and "
                    "this could have more. Ask for fewer, lower max_tokens or n, or stream.",
                    param="logprobs",
                )
        yield Started(prompt_tokens=started.prompt_tokens)
        # The prompts all run at once; only their reading takes turns.
        first = 0
        for request, events in zip(requests, streams, strict=True):
            async for each in events:
                if isinstance(each, Finished):
                    state.count(each)
                elif isinstance(each, Delta):
                    number = {"candidate": first + each.candidate}
                    state.hear(delta := each.model_copy(update=number) if first else each)
                    yield delta
            first += request.candidates


def _logprobs_to_hold(request: GenerateRequest, started: Started) -> int:
    if request.stream or request.top_logprobs is None:
        return 0
    tokens = (started.max_tokens or request.max_tokens or 0) + request.echo * started.prompt_tokens
    return request.candidates * tokens * (1 + request.top_logprobs)
