"""Checks a `GenerateRequest` and turns it into a `TokenRequest`."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from paddock.backends import limits
from paddock.errors import InvalidRequestError
from paddock.spec.deployment import ModelInfo
from paddock.spec.events import Started, Tokenized
from paddock.spec.requests import (
    CharacterPrompt,
    ChatPrompt,
    GenerateRequest,
    Prompt,
    TextPrompt,
    TokenizeRequest,
)
from paddock.spec.tokens import TokenRequest
from paddock.text.call_formats import HERMES
from paddock.text.call_parser import CallSyntax
from paddock.text.character import encode_character
from paddock.text.codec import TextCodec
from paddock.text.grammar import reply_grammar
from paddock.text.loosening import loosened
from paddock.text.stops import StopStrings
from paddock.text.thought_formats import ReplyStart
from paddock.text.tool_choice import tool_choice

if TYPE_CHECKING:
    from paddock.text.constraint import GrammarCompiler, GrammarConstraint


@dataclass(frozen=True)
class Plan:
    request: GenerateRequest
    tokens: TokenRequest
    stops: StopStrings
    calls: CallSyntax | None
    reply_start: ReplyStart | None  # None for raw text, which is returned as it is written
    started: Started
    # Those that guide sampling only in part: by the tool's name, and under None the answer's.
    schemas_to_check: Mapping[str | None, dict[str, Any]]


class Planner:
    """`plan` blocks, and is safe to call from several threads."""

    def __init__(self, codec: TextCodec, info: ModelInfo) -> None:
        self._codec = codec
        self._info = info
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()
        self._tokens_holding = lru_cache(maxsize=16)(codec.tokenizer.tokens_holding)

    def plan(self, request: GenerateRequest) -> Plan:
        prompt, schema, calls = request.prompt, request.json_schema, None
        choice = tool_choice(prompt) if isinstance(prompt, ChatPrompt) else None
        limits.check_options(request, self._info, has_tools=choice is not None)
        if isinstance(prompt, ChatPrompt):
            if choice is not None:
                form = HERMES if prompt.prompt_format else self._codec.template.call_format
                calls = CallSyntax(form, choice, follows_text=schema is None)
            # Programs that demand data size their limits for the data, so they think on request.
            wants_data = schema is not None or (choice and choice.required)
            if wants_data and prompt.thinks is None and self._codec.thinking.has_switch:
                prompt = prompt.model_copy(update={"reasoning_effort": "none"})
        prompt_ids, start, started = self._encode(prompt)
        start = None if request.echo else start
        defaults = self._codec.generation_defaults
        defaults = {name: defaults[name] for name in request.left_to_model & defaults.keys()}
        max_tokens = limits.completion_budget(request, len(prompt_ids), self._info)
        max_tokens = min(max_tokens, defaults.pop("max_tokens", max_tokens))
        started = started.model_copy(update={"max_tokens": max_tokens})

        grammar, constraint = None, None
        if schema is not None or calls is not None:
            tokenizer = self._codec.tokenizer
            grammar = reply_grammar(schema, calls, start, tokenizer.special_tokens)
            constraint = self._compile(grammar)
            if self._info.backend == "vllm":
                grammar = self._vllm_grammar(schema, calls, start)
        end_ids = self._codec.turn_end_ids if grammar or _is_turn(prompt) else self._codec.end_ids
        sampling, breakers, spared = request.sampling, frozenset[int](), frozenset[int]()
        if sampling.dry_multiplier:  # a turn must be able to end as the last one did
            breakers = self._tokens_holding(sampling.dry_sequence_breakers)
            breakers |= self._codec.tokenizer.special_ids
        if sampling.xtc_probability:  # or paragraphs and replies would run on
            spared = self._tokens_holding(("\n",)) | end_ids
        tokens = TokenRequest(
            prompt_ids=prompt_ids,
            max_tokens=max_tokens,
            sampling=sampling.model_copy(update=defaults),
            candidates=request.candidates,
            stop_ids=frozenset() if request.ignore_eos else end_ids,
            top_logprobs=request.top_logprobs,
            score_prompt=request.echo and request.top_logprobs is not None,
            new_constraint=None if constraint is None else constraint.copy,
            grammar=grammar,
            cache_salt=request.cache_salt,
            dry_breakers=breakers,
            xtc_spared=spared,
        )
        tools = choice.tools if choice else ()
        schemas = [(None, schema), *((tool.name, tool.parameters) for tool in tools)]
        unguided = {name: each for name, each in schemas if each and loosened(each) != each}
        return Plan(request, tokens, StopStrings(request.stop), calls, start, started, unguided)

    def tokenize(self, request: TokenizeRequest) -> Tokenized:
        codec, prompt = self._codec, request.prompt
        max_characters = limits.max_prompt_characters(self._info)
        ids: Sequence[int]
        if isinstance(prompt, ChatPrompt):
            ids = codec.encode_chat(prompt, max_characters)
        elif isinstance(prompt, TextPrompt):
            encode = codec.encode_text if request.add_special_tokens else codec.encode_rendered
            ids = encode(prompt.text, max_characters)
        else:
            limits.check_ids(ids := prompt.token_ids, "tokens", self._info)
        if not request.spell:
            return Tokenized(token_ids=tuple(ids))
        pieces = (codec.tokenizer.token_bytes(id).decode(errors="replace") for id in ids)
        [text] = codec.tokenizer.decode([ids])
        return Tokenized(token_ids=tuple(ids), pieces=tuple(pieces), text=text)

    def _encode(self, prompt: Prompt) -> tuple[Sequence[int], ReplyStart | None, Started]:
        max_characters = limits.max_prompt_characters(self._info)
        ids: Sequence[int]
        start, model_input, dropped = None, None, None
        if isinstance(prompt, CharacterPrompt):
            character = encode_character(self._codec, prompt)
            ids, model_input, dropped = character.ids, character.text, character.dropped
            start = self._codec.thinking.reply_start(character.text, thinks=False)
        elif isinstance(prompt, ChatPrompt):
            ids, start = self._codec.open_reply(prompt, max_characters)
        elif isinstance(prompt, TextPrompt):
            ids = self._codec.encode_text(prompt.text, max_characters) if prompt.text else ()
        else:
            ids = prompt.token_ids
        if not ids:
            raise InvalidRequestError("The prompt is empty. Give it some text.", param="prompt")
        limits.check_ids(ids, "prompt", self._info)
        return ids, start, Started(prompt_tokens=len(ids), model_input=model_input, dropped=dropped)

    def _vllm_grammar(
        self, schema: dict[str, Any] | None, calls: CallSyntax | None, start: ReplyStart | None
    ) -> str:
        """vLLM's llguidance reads tokenizer.json in its own way."""
        tokenizer = self._codec.tokenizer
        # It takes every added `<tag>` as special, so no text in a grammar matches one.
        added = tokenizer.added_tokens.items()
        tags = {text: id for text, id in added if text.startswith("<") and text.endswith(">")}
        lark = reply_grammar(schema, calls, start, tokenizer.special_tokens | tags)
        # It knows only the tokenizer's EOS as an end, which for Gemma is not what ends a turn.
        ends = ",".join(map(str, sorted(self._codec.turn_end_ids)))
        return f"start: reply <[{ends}]>?\nreply:{lark.removeprefix('start:')}"

    def _compile(self, lark: str) -> "GrammarConstraint":
        with self._compiler_lock:
            if self._compiler is None:  # most replicas never need it, so none starts with it
                from paddock.text.constraint import GrammarCompiler

                self._compiler = GrammarCompiler(self._codec.tokenizer, self._codec.turn_end_ids)
        return self._compiler.compile(lark)


def _is_turn(prompt: Prompt) -> bool:
    """Whether the chat template writes it."""
    if isinstance(prompt, CharacterPrompt):
        return prompt.formatter is None
    return isinstance(prompt, ChatPrompt) and prompt.prompt_format is None
