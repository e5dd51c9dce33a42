"""Finds out what a remote server can do, by asking it for a few tokens."""

import json
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from paddock.backends.remote.client import ApiClient, RouteMissingError
from paddock.backends.remote.dialects import DIALECTS, Dialect
from paddock.backends.remote.replies import Chunk, Listed, Listing, Scored, Usage
from paddock.errors import BusyError, InvalidRequestError, PaddockError, UnavailableError

CHAT, COMPLETIONS = "chat/completions", "completions"

_HELLO = [{"role": "user", "content": "Hello"}]
_ONLY_ANSWER = {"z": "qj"}  # which no model says to "Hello" unless it is made to
_SCHEMA = {
    "type": "object",
    "properties": {"z": {"type": "string", "enum": ["qj"]}},
    "required": ["z"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": _SCHEMA}}]


@dataclass(frozen=True)
class Server:
    listed: Listed
    dialect: Dialect
    length_key: str  # OpenAI's newer models refuse `max_tokens` in chat
    top_logprobs: int  # the longest list that it gives, or 0
    has_completions: bool
    has_schemas: bool
    has_tools: bool
    counts_tokens: bool


@dataclass(frozen=True)
class Answer:
    text: str
    scored: list[Scored]
    usage: Usage | None


async def ask(client: ApiClient, path: str, body: dict[str, Any]) -> Answer:
    async with aclosing(client.stream(path, body, Chunk)) as stream:
        chunks = [chunk async for chunk in stream]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    if not any(choice.finish_reason for choice in choices):
        raise client.fault("ended its answer without finishing it")
    return Answer(
        "".join(choice.text or choice.delta.content for choice in choices),
        [scored for choice in choices for scored in choice.logprobs.scored()],
        next((chunk.usage for chunk in reversed(chunks) if chunk.usage), None),
    )


def schema_format(schema: dict[str, Any]) -> dict[str, Any]:
    # Without `strict`, a hosted API takes the schema as advice.
    return {
        "type": "json_schema",
        "json_schema": {"name": "reply", "schema": schema, "strict": True},
    }


async def survey(client: ApiClient, model: str) -> Server:
    async def attempt(path: str, **body: Any) -> Answer | PaddockError:
        try:
            return await ask(client, path, {"model": model, **body})
        except (InvalidRequestError, RouteMissingError) as refusal:
            return refusal

    offered = await _list_models(client)
    length_key = "max_tokens"
    chat = await attempt(CHAT, messages=_HELLO, max_tokens=1)
    if isinstance(chat, PaddockError) and "max_completion_tokens" in chat.message:
        length_key = "max_completion_tokens"
        chat = await attempt(CHAT, messages=_HELLO, max_completion_tokens=16)
    completion = await attempt(COMPLETIONS, prompt="Hello", max_tokens=1)
    working = [answer for answer in (chat, completion) if isinstance(answer, Answer)]
    if not working:
        names = ", ".join(repr(each.id[:100]) for each in offered[:8])
        raise UnavailableError(f"{chat}{f' It lists: {names}.' if names else ''}")

    # llama.cpp answers to any name.
    alone = offered[0] if len(offered) == 1 else Listed(id=model)
    listed = next((each for each in offered if each.id == model), alone)
    dialect, top_logprobs = DIALECTS.get(listed.owned_by, Dialect()), 0
    for count in dialect.top_logprobs:
        if isinstance(chat, Answer):
            asked = {"logprobs": True, "top_logprobs": count, length_key: 2}
            scored = await attempt(CHAT, messages=_HELLO, **asked)
        else:
            scored = await attempt(COMPLETIONS, prompt="Hello", logprobs=count, max_tokens=2)
        if isinstance(scored, Answer) and any(each.top_logprobs for each in scored.scored):
            top_logprobs = count
            break
    shaped = {"response_format": schema_format(_SCHEMA), "temperature": 0, length_key: 64}
    tooled = await attempt(CHAT, messages=_HELLO, tools=_TOOLS, **{length_key: 16})
    return Server(
        listed=listed,
        dialect=dialect,
        length_key=length_key,
        top_logprobs=top_logprobs,
        has_completions=isinstance(completion, Answer),
        has_schemas=_is_only_answer(await attempt(CHAT, messages=_HELLO, **shaped)),
        has_tools=_has_read_more(tooled, chat),
        counts_tokens=working[0].usage is not None,
    )


async def _list_models(client: ApiClient) -> list[Listed]:
    # Not every server lists. One that is down says so again at the next request.
    with suppress(UnavailableError, InvalidRequestError, BusyError):
        return (await client.fetch("models", None, Listing)).data
    return []


def _has_read_more(answer: Answer | PaddockError, plain: Answer | PaddockError) -> bool:
    """A chat template that knows no tools drops them without a word."""
    if not (isinstance(answer, Answer) and isinstance(plain, Answer)):
        return False
    if answer.usage is None or plain.usage is None:
        return True
    return answer.usage.prompt_tokens > plain.usage.prompt_tokens


def _is_only_answer(answer: Answer | PaddockError) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(answer, Answer) and json.loads(answer.text) == _ONLY_ANSWER
    return False
