"""Checks a `GenerateRequest` and turns it into a `TokenRequest`."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paddock.backends import limits
from paddock.errors import InvalidRequestError
from paddock.spec.deployment import ModelInfo
from paddock.spec.events import Started
from paddock.spec.requests import CharacterPrompt, ChatPrompt, GenerateRequest, Prompt, TextPrompt
from paddock.spec.tokens import TokenRequest
from paddock.text.call_formats import HERMES
from paddock.text.call_parser import CallSyntax
from paddock.text.character import encode_character
from paddock.text.codec import TextCodec
from paddock.text.grammar import ToolChoice, json_grammar, tool_choice, tool_grammar
from paddock.text.stops import StopStrings

if TYPE_CHECKING:
    from paddock.text.constraint import GrammarCompiler, GrammarConstraint


@dataclass(frozen=True)
class Plan:
    request: GenerateRequest
    tokens: TokenRequest
    stops: StopStrings
    calls: CallSyntax | None
    started: Started


class Planner:
    """`plan` blocks, and is safe to call from several threads."""

    def __init__(self, codec: TextCodec, info: ModelInfo) -> None:
        self._codec = codec
        self._info = info
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    def plan(self, request: GenerateRequest) -> Plan:
        prompt, schema = request.prompt, request.json_schema
        choice = tool_choice(prompt) if isinstance(prompt, ChatPrompt) else None
        limits.check_options(request, self._info, has_tools=choice is not None)
        if isinstance(prompt, ChatPrompt) and (schema is not None or (choice and choice.required)):
            # The grammar applies from the first token, which leaves no room to think aloud.
            options = {"enable_thinking": False} | prompt.template_options
            prompt = prompt.model_copy(update={"template_options": options})
        prompt_ids, started = self._encode(prompt)
        max_tokens = limits.completion_budget(request, len(prompt_ids), self._info)
        grammar, calls = self._grammar(prompt, schema, choice)
        tokens = TokenRequest(
            prompt_ids=prompt_ids,
            max_tokens=max_tokens,
            sampling=request.sampling,
            candidates=request.candidates,
            stop_ids=frozenset() if request.ignore_eos else self._codec.end_ids,
            top_logprobs=request.top_logprobs,
            score_prompt=request.echo and request.top_logprobs is not None,
            new_constraint=None if grammar is None else self._compile(grammar).copy,
            grammar=grammar,
        )
        return Plan(request, tokens, StopStrings(request.stop), calls, started)

    def _encode(self, prompt: Prompt) -> tuple[Sequence[int], Started]:
        max_characters = limits.max_prompt_characters(self._info)
        ids: Sequence[int]
        model_input, dropped = None, None
        if isinstance(prompt, CharacterPrompt):
            character = encode_character(self._codec, prompt)
            ids, model_input, dropped = character.ids, character.text, character.dropped
        elif isinstance(prompt, ChatPrompt):
            ids = self._codec.encode_chat(prompt, max_characters)
        elif isinstance(prompt, TextPrompt):
            ids = self._codec.encode_text(prompt.text, max_characters) if prompt.text else ()
        else:
            ids = prompt.token_ids
        if not ids:
            raise InvalidRequestError("The prompt is empty. Give it some text.", param="prompt")
        limits.check_ids(ids, "prompt", self._info)
        return ids, Started(prompt_tokens=len(ids), model_input=model_input, dropped=dropped)

    def _grammar(
        self, prompt: Prompt, schema: dict[str, Any] | None, choice: ToolChoice | None
    ) -> tuple[str | None, CallSyntax | None]:
        if choice is None:
            return (None if schema is None else json_grammar(schema)), None
        has_own_format = isinstance(prompt, ChatPrompt) and prompt.prompt_format is not None
        form = HERMES if has_own_format else self._codec.template.call_format
        grammar = tool_grammar(choice, form, self._codec.tokenizer, schema)
        return grammar, CallSyntax(form, choice, follows_text=schema is None)

    def _compile(self, lark: str) -> "GrammarConstraint":
        with self._compiler_lock:
            if self._compiler is None:  # most replicas never need it, so none starts with it
                from paddock.text.constraint import GrammarCompiler

                self._compiler = GrammarCompiler(self._codec.tokenizer, self._codec.end_ids)
        return self._compiler.compile(lark)
