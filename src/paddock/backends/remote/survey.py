"""Finds out what a remote server can do, from its kind and by asking it for a few tokens."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from paddock.backends.limits import MAX_STOP_STRINGS
from paddock.backends.remote.client import ApiClient, RouteMissingError
from paddock.backends.remote.replies import Chunk, Listed, Listing, Scored, Usage
from paddock.errors import BusyError, InvalidRequestError, PaddockError, UnavailableError
from paddock.spec.requests import ReasoningEffort
from paddock.text.thinking import switch_options

CHAT, COMPLETIONS = "chat/completions", "completions"

_THOUGHT_KEYS = ("reasoning_content", "reasoning")
_THOUGHT_TOKENS = 256  # enough to think about a greeting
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
class Dialect:
    """What a kind of server understands beyond OpenAI's own API."""

    # The server's name for each extension that it has.
    extensions: Mapping[str, str] = field(default_factory=dict)
    top_k_off: int = 0
    top_logprobs: tuple[int, ...] = (20, 5)  # lengths of list to try, the longest first
    # It keeps stop strings off the thoughts, and maps any `reasoning_effort` to its template.
    handles_thinking: bool = False
    has_models_defaults: bool = False  # from generation_config.json, for what a request leaves out
    knows_cache_salt: bool = False
    most_stops: int = 4  # OpenAI's limit, and vLLM's. Paddock looks for more itself


_COMMON = {
    name: name
    for name in ("top_k", "min_p", "repetition_penalty", "ignore_eos", "chat_template_kwargs")
}
_VLLMS = _COMMON | {
    name: name
    for name in ("skip_special_tokens", "add_generation_prompt", "continue_final_message")
}

# By `owned_by` in the list of models. Any other server might drop an extension without a word.
DIALECTS = {
    "vllm": Dialect(_VLLMS, top_k_off=-1, has_models_defaults=True, knows_cache_salt=True),
    "sglang": Dialect(_COMMON, top_k_off=-1, most_stops=MAX_STOP_STRINGS),
    "paddock": Dialect(
        _VLLMS,
        handles_thinking=True,
        has_models_defaults=True,
        knows_cache_salt=True,
        most_stops=MAX_STOP_STRINGS,
    ),
    "llamacpp": Dialect(
        _COMMON | {"repetition_penalty": "repeat_penalty"},
        top_logprobs=(200, 20),
        most_stops=MAX_STOP_STRINGS,
    ),
}


@dataclass(frozen=True)
class RemoteThinking:
    """How a remote server's model thinks, and how to tell it not to."""

    dialect: Dialect
    least_effort: str | None = None  # the lowest `reasoning_effort` that the server takes
    by_default: bool = False
    history_key: str = "reasoning_content"
    # The server leaves the thought in the content, without the `<think>` that was in the prompt.
    is_unopened: bool = False
    is_unopened_when_off: bool = False

    def switch(self, thinks: bool | None, effort: ReasoningEffort | None = None) -> dict[str, Any]:
        """The fields of a chat request. A server may act on either of the two."""
        if thinks is None:
            return {}
        level: str | None = effort if thinks else self.least_effort
        if "chat_template_kwargs" not in self.dialect.extensions:
            return {"reasoning_effort": level} if level else {}
        options = switch_options(thinks)
        if level not in (None, "none") and not self.dialect.handles_thinking:
            level = options["reasoning_effort"] = "low" if level == "minimal" else level
        body = {"reasoning_effort": level} if level and self.least_effort else {}
        return body | {"chat_template_kwargs": options}

    def starts_in_thought(self, thinks: bool | None) -> bool:
        return self.is_unopened_when_off if thinks is False else self.is_unopened


@dataclass(frozen=True)
class ServerTraits:
    listed: Listed
    dialect: Dialect
    length_key: str  # OpenAI's newer models refuse `max_tokens` in chat
    top_logprobs: int  # the longest list that it gives, or 0
    has_completions: bool
    has_schemas: bool
    has_tools: bool
    counts_tokens: bool
    thinking: RemoteThinking
    takes_salt: bool

    def salted(self, cache_salt: str) -> dict[str, str]:
        return {"cache_salt": cache_salt} if cache_salt and self.takes_salt else {}

    def cached_tokens(self, usage: Usage, cache_salt: str) -> int:
        """Where all users share one cache, the count would confirm a guess at another's prompt."""
        is_private = self.takes_salt or not cache_salt
        return usage.prompt_tokens_details.cached_tokens if is_private else 0


@dataclass(frozen=True)
class Answer:
    text: str
    scored: list[Scored]
    usage: Usage | None
    thought_key: str | None  # the field in which the server sent a thought, if it did

    @property
    def has_unopened_thought(self) -> bool:
        return "</think>" in self.text and "<think>" not in self.text

    @property
    def has_thought(self) -> bool:
        hidden = self.usage and self.usage.completion_tokens_details.reasoning_tokens
        return bool(self.thought_key or hidden or "think>" in self.text)


async def ask(client: ApiClient, path: str, body: dict[str, Any]) -> Answer:
    async with aclosing(client.stream(path, body, Chunk)) as stream:
        chunks = [chunk async for chunk in stream]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    if not any(choice.finish_reason for choice in choices):
        raise client.fault("ended its answer without finishing it")
    keys = (key for key in _THOUGHT_KEYS if any(getattr(c.delta, key) for c in choices))
    return Answer(
        "".join(choice.text or choice.delta.content for choice in choices),
        [scored for choice in choices for scored in choice.logprobs.scored()],
        next((chunk.usage for chunk in reversed(chunks) if chunk.usage), None),
        next(keys, None),
    )


def schema_format(schema: dict[str, Any]) -> dict[str, Any]:
    # Without `strict`, a hosted API takes the schema as advice.
    return {
        "type": "json_schema",
        "json_schema": {"name": "reply", "schema": schema, "strict": True},
    }


async def survey(client: ApiClient, model: str) -> ServerTraits:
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
    has_tools = False
    with suppress(UnavailableError):  # llama.cpp without --jinja answers 500
        tooled = await attempt(CHAT, messages=_HELLO, tools=_TOOLS, **{length_key: 16})
        has_tools = _has_read_more(tooled, chat)
    has_schemas = _is_only_answer(await attempt(CHAT, messages=_HELLO, **shaped))
    thinking = RemoteThinking(dialect)
    if isinstance(chat, Answer):
        thinking = await _survey_thinking(attempt, thinking, length_key)
    if thinking.by_default and not has_schemas:  # the thought may have taken all its tokens
        shaped |= {length_key: 4 * _THOUGHT_TOKENS} | thinking.switch(False)
        has_schemas = _is_only_answer(await attempt(CHAT, messages=_HELLO, **shaped))
    takes_salt = dialect.knows_cache_salt and isinstance(
        await attempt(COMPLETIONS, prompt="Hello", max_tokens=1, cache_salt="survey"), Answer
    )
    return ServerTraits(
        listed=listed,
        dialect=dialect,
        length_key=length_key,
        top_logprobs=top_logprobs,
        has_completions=isinstance(completion, Answer),
        has_schemas=has_schemas,
        has_tools=has_tools,
        counts_tokens=working[0].usage is not None,
        thinking=thinking,
        takes_salt=takes_salt,
    )


async def _survey_thinking(
    attempt: Callable[..., Awaitable[Answer | PaddockError]],
    thinking: RemoteThinking,
    length_key: str,
) -> RemoteThinking:
    async def greet(tokens: int, **body: Any) -> Answer | None:
        with suppress(UnavailableError):  # llama.cpp answers 500 where a template raises
            answer = await attempt(CHAT, messages=_HELLO, **{length_key: tokens}, **body)
            return answer if isinstance(answer, Answer) else None
        return None

    for effort in ("none", "minimal", "low"):
        if await greet(16, reasoning_effort=effort):
            thinking = replace(thinking, least_effort=effort)
            break
    if not (usual := await greet(_THOUGHT_TOKENS)):
        return thinking
    quiet = usual.has_unopened_thought and await greet(_THOUGHT_TOKENS, **thinking.switch(False))
    return replace(
        thinking,
        by_default=usual.has_thought,
        history_key=usual.thought_key or thinking.history_key,
        is_unopened=usual.has_unopened_thought,
        is_unopened_when_off=bool(quiet and quiet.has_unopened_thought),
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
        if isinstance(answer, Answer):
            return bool(json.loads(answer.text.rpartition("</think>")[2]) == _ONLY_ANSWER)
    return False
