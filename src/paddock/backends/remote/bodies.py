"""Writes a `GenerateRequest` in OpenAI's terms, or says why this server cannot take it."""

import json
from dataclasses import dataclass
from typing import Any

from paddock.backends import limits
from paddock.backends.remote.survey import CHAT, COMPLETIONS, DIALECTS, ServerTraits, schema_format
from paddock.errors import InvalidRequestError
from paddock.spec.character import GenerationParams
from paddock.spec.deployment import ModelInfo
from paddock.spec.events import Started
from paddock.spec.requests import (
    THINKING_SWITCHES,
    CharacterPrompt,
    ChatPrompt,
    GenerateRequest,
    Message,
    TextPrompt,
    TokenPrompt,
)
from paddock.text.checks import check_length, check_unicode
from paddock.text.estimate import BYTES_PER_TOKEN, estimate_character
from paddock.text.prompt_format import write_messages
from paddock.text.thinking import Thinking
from paddock.text.thought_formats import ReplyStart

_STANDARD = {"temperature", "top_p", "presence_penalty", "frequency_penalty"}
_OFF: dict[str, Any] = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "ignore_eos": False}
# A character turn goes without these where it must: only Paddock's own measurements run one to its
# full length, and a recipe's default should not rule out every hosted API.
_DISPENSABLE = (("ignore_eos", True), ("top_k", GenerationParams().top_k))


@dataclass(frozen=True)
class Call:
    path: str
    body: dict[str, Any]
    started: Started  # its count is an estimate: the server gives its own at the end
    reply_start: ReplyStart | None  # None for raw text, which is returned as it is written
    own_stops: tuple[str, ...]  # the server would refuse so many, or find them in the thought

    def unmet_demand(self, text: str) -> str | None:
        """What a reply that ended by itself with no call should have been, if it is not."""
        if self.body.get("tool_choice") == "required":
            return "a tool call"
        try:
            if "response_format" in self.body:
                json.loads(text)
        except (ValueError, RecursionError):
            return "JSON"
        return None


def write_call(request: GenerateRequest, model: str, server: ServerTraits, info: ModelInfo) -> Call:
    prompt, model_input, dropped = request.prompt, None, None
    if isinstance(prompt, CharacterPrompt):
        estimate = estimate_character(prompt)
        prompt, model_input, dropped = estimate.prompt, estimate.text, estimate.dropped
    has_tools = isinstance(prompt, ChatPrompt) and bool(prompt.tools)
    _check(request, server, info, has_tools=has_tools)
    if isinstance(prompt, ChatPrompt) and prompt.prompt_format:
        if has_tools:
            raise _cannot("use tools with a model file's prompt format", "tools")
        if prompt.continue_final_message or not prompt.add_generation_prompt:
            raise _cannot("continue a message in a model file's prompt format", "messages")
        prompt = TextPrompt(text=write_messages(prompt.prompt_format, prompt))

    thinks = request.prompt.thinks if isinstance(request.prompt, ChatPrompt) else False
    start = None
    if isinstance(prompt, ChatPrompt):
        # A server that does not tell thoughts from answers holds all of a reply to the grammar.
        is_held = request.json_schema is not None or prompt.tool_choice == "required"
        is_open = server.thinking.starts_in_thought(thinks) and not is_held
        start = ReplyStart(place="in thought" if is_open else "before thought")
        if prompt.continue_final_message:
            start = Thinking().continuation(prompt.messages[-1].content or "")
    elif isinstance(prompt, TextPrompt) and prompt is not request.prompt:
        if thinks is False:
            prompt = TextPrompt(text=Thinking().without_thought(prompt.text, is_rendered=False))
        start = Thinking().reply_start(prompt.text, thinks)

    body = {"model": model, **_sampling(request, server), **server.salted(request.cache_salt)}
    for name, value in _departures(request).items():
        if name not in server.dialect.extensions:
            raise _cannot(f"be relied on for {name}", name)
        body[name] = value
    may_think = start and (thinks or start.expects_thought or server.thinking.by_default)
    is_handled = server.dialect.handles_thinking and isinstance(prompt, ChatPrompt)
    are_too_many = len(request.stop) > server.dialect.most_stops
    own_stops = request.stop if are_too_many or (may_think and not is_handled) else ()
    if request.stop and not own_stops:
        body["stop"] = request.stop
    if isinstance(prompt, ChatPrompt):
        path, tokens = CHAT, _measure([message.content or "" for message in prompt.messages], info)
        body |= _chat(request, prompt, server)
    else:
        if not server.has_completions:
            raise _cannot("complete raw text, which a formatter needs too", "prompt")
        raw = list(prompt.token_ids) if isinstance(prompt, TokenPrompt) else prompt.text
        if not raw:
            raise InvalidRequestError("The prompt is empty. Give it some text.", param="prompt")
        path, tokens = COMPLETIONS, _measure([raw], info) if isinstance(raw, str) else len(raw)
        # Left out, the length would be 16.
        body |= {
            "prompt": raw,
            "max_tokens": request.max_tokens or max(1, info.max_context - tokens),
        }
        if request.top_logprobs is not None:
            body["logprobs"] = max(1, request.top_logprobs)
    if request.json_schema is not None:
        if path != CHAT:
            raise _cannot("hold raw text to a schema. Send it messages", "response_format")
        # A hosted API's strict schemas must name every key. llama.cpp ignores `json_object`.
        is_any_object = request.json_schema == {"type": "object"} and not server.dialect.extensions
        body["response_format"] = (
            {"type": "json_object"} if is_any_object else schema_format(request.json_schema)
        )
    most = request.max_tokens or limits.open_budget(request, max(1, info.max_context - tokens))
    started = Started(
        prompt_tokens=tokens, max_tokens=most, model_input=model_input, dropped=dropped
    )
    return Call(path, body, started, start, own_stops)


def _check(
    request: GenerateRequest, server: ServerTraits, info: ModelInfo, *, has_tools: bool
) -> None:
    any_id = info.model_copy(update={"vocabulary_size": 2**31})  # the server checks those
    limits.check_options(request, any_id, has_tools=has_tools)
    if server.dialect is DIALECTS["vllm"]:
        limits.check_vllm_sampling(request.sampling)
    if has_tools and not server.has_tools:
        raise _cannot("show tools to this model", "tools")
    if request.echo:
        raise _cannot("echo or score a prompt", "echo")
    if request.max_tokens == 0:
        raise _cannot("take a max_tokens of 0", "max_tokens")
    if (request.top_logprobs or 0) > server.top_logprobs:
        raise _cannot(f"list more than {server.top_logprobs} logprobs", "top_logprobs")


def _departures(request: GenerateRequest) -> dict[str, bool]:
    """The switches that are not as they usually are."""
    departures = {} if request.skip_special_tokens else {"skip_special_tokens": False}
    if isinstance(prompt := request.prompt, ChatPrompt):
        if prompt.continue_final_message:
            departures["continue_final_message"] = True
        if prompt.continue_final_message or not prompt.add_generation_prompt:
            departures["add_generation_prompt"] = False
    return departures


def _sampling(request: GenerateRequest, server: ServerTraits) -> dict[str, Any]:
    """Every setting is spelled out, unless the server's defaults are known to be the model's."""
    body = request.sampling.model_dump(include=_STANDARD)
    if request.sampling.logit_bias:
        body["logit_bias"] = request.sampling.logit_bias
    asked = request.sampling.model_dump(include=set(_OFF)) | {"ignore_eos": request.ignore_eos}
    is_turn = isinstance(request.prompt, CharacterPrompt)
    for name, value in asked.items():
        if spelling := server.dialect.extensions.get(name):
            body[spelling] = server.dialect.top_k_off if name == "top_k" and not value else value
        elif is_turn and (name, value) in _DISPENSABLE:
            continue
        elif value != _OFF[name]:
            where = " in generation_params" if is_turn else ""
            off = str(_OFF[name]).lower()
            raise _cannot(f"be relied on for {name}. Set it to {off}{where}", name)
    left = request.left_to_model if server.dialect.has_models_defaults else ()
    return {name: value for name, value in body.items() if name not in left}


def _chat(request: GenerateRequest, prompt: ChatPrompt, server: ServerTraits) -> dict[str, Any]:
    body = server.thinking.switch(prompt.thinks, prompt.reasoning_effort)
    body["messages"] = [_message(each, server.thinking.history_key) for each in prompt.messages]
    if request.max_tokens is not None:
        body[server.length_key] = request.max_tokens
    if request.top_logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": max(1, request.top_logprobs)}
    if options := prompt.template_options:
        if "chat_template_kwargs" in server.dialect.extensions:
            body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | options
        # Turning thinking off is the one thing that can be said in OpenAI's own terms.
        elif prompt.thinks is not False or not options.keys() <= set(THINKING_SWITCHES):
            raise _cannot("be relied on for chat_template_kwargs", "chat_template_kwargs")
    if prompt.tools:
        # Not every server can force a tool by name.
        body["tool_choice"] = "required" if prompt.forced_tool else prompt.tool_choice
        body["parallel_tool_calls"] = prompt.parallel_tool_calls and not prompt.forced_tool
        body["tools"] = [
            {"type": "function", "function": tool.model_dump(exclude_none=True)}
            for tool in prompt.tools
            if prompt.forced_tool in (None, tool.name)
        ]
    return body


def _message(message: Message, thought_key: str) -> dict[str, Any]:
    written = message.model_dump(exclude={"tool_calls", "reasoning_content"}, exclude_none=True)
    if message.reasoning_content:
        written[thought_key] = message.reasoning_content
    if message.tool_calls:
        written["tool_calls"] = [
            {"id": call.id, "type": "function", "function": call.model_dump(exclude={"id"})}
            for call in message.tool_calls
        ]
    return written


def _measure(texts: list[str], info: ModelInfo) -> int:
    check_length(sum(map(len, texts)), limits.max_prompt_characters(info))
    for text in texts:
        check_unicode(text, "The prompt")
    return -(-sum(len(text.encode()) for text in texts) // BYTES_PER_TOKEN)


def _cannot(what: str, param: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This model is on a remote server, which cannot {what}.", param=param
    )
