"""The body of `/v1/messages`, and how it reads as a chat request."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from paddock.protocols.fields import Fields, Part, unreadable
from paddock.protocols.openai.chat_request import MAX_MESSAGES, MAX_PARTS, ChatRequest, translated
from paddock.spec.requests import MAX_TOOLS, CacheSalt

Json = dict[str, Any]

# Anthropic's least budget is 1,024 tokens. A budget is not enforced, and only picks an effort.
_EFFORT_UP_TO = {4096: "low", 16_384: "medium"}


class TextBlock(Part):
    type: Literal["text"]
    text: str


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


def _blocks_of(*kinds: str) -> BeforeValidator:
    def read(content: Any) -> Any:
        if isinstance(content, list) and len(content) > MAX_PARTS:
            raise ValueError(f"At most {MAX_PARTS:,} blocks may be sent")
        for block in content if isinstance(content, list) else ():
            if isinstance(block, dict) and block.get("type") not in kinds:
                raise unreadable(block.get("type"))
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return BeforeValidator(read, json_schema_input_type=str | list[Json])


Texts = Annotated[list[TextBlock], Field(fail_fast=True), _blocks_of("text")]


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False


_Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class AnthropicMessage(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[_Block],
        Field(fail_fast=True),
        _blocks_of("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
    ]


class AnthropicTool(Part):
    harmless_at: ClassVar[Mapping[str, Any]] = {"type": "custom"}  # others run on Anthropic's side

    name: str
    description: str | None = None
    input_schema: Json


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Fields):
    harmless = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int = Field(default=8192, ge=1)


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Fields):
    harmless = frozenset(
        {"service_tier", "cache_control", "inference_geo", "speed", "diagnostics"}
        | {"context_management"}  # it trims a conversation that is too long, which gets 400 here
    )

    model: str | None = Field(default=None, max_length=1024)
    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Texts = []
    tools: list[AnthropicTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    metadata: Json = {}

    def to_chat(self, **more: Any) -> ChatRequest:
        system = {"role": "system", "content": _joined(self.system)}
        messages: list[Json] = [system] if self.system else []
        # Anthropic reads neighbours of one role as one turn.
        for role, turn in groupby(self.messages, key=lambda message: message.role):
            messages += _chat_messages(role, [block for each in turn for block in each.content])
        last, choice, form = messages[-1], self.tool_choice, self.output_config.format
        is_reply = last["role"] == "assistant" and not last["tool_calls"]
        if is_reply and not last["content"] and len(messages) > 1:
            messages.pop()
        named = {"function": {"name": choice.name}}
        tools = [
            {"name": t.name, "description": t.description, "parameters": t.input_schema}
            for t in self.tools
        ]
        return translated(
            {
                "model": self.model,
                "user": self.metadata.get("user_id"),
                "metadata": self.metadata,
                "messages": messages,
                "continue_final_message": is_reply and bool(last["content"]),
                "tools": [{"function": tool} for tool in tools],
                "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "reasoning_effort": self._effort(),
                "response_format": form
                and {"type": "json_schema", "json_schema": {"schema": form.definition}},
                **more,
            }
        )

    def _effort(self) -> str:
        if self.thinking.type == "disabled":
            return "none"
        fitting = (e for most, e in _EFFORT_UP_TO.items() if self.thinking.budget_tokens <= most)
        return self.output_config.effort or next(fitting, "high")


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=1)
    stop_sequences: list[str] = Field(default=[], fail_fast=True)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool = False
    cache_salt: CacheSalt | None = None

    def to_chat(self, **more: Any) -> ChatRequest:
        same = {"max_tokens", "temperature", "top_p", "top_k", "stream", "cache_salt"}
        return super().to_chat(stop=self.stop_sequences, **self.model_dump(include=same), **more)


def _chat_messages(role: str, blocks: Sequence[_Block]) -> list[Json]:
    """The tools' results come first, as each is a message of its own."""
    results: list[Json] = [
        {
            "role": "tool",
            "tool_call_id": block.tool_use_id,
            "content": "Error: " * block.is_error + _joined(block.content),
        }
        for block in blocks
        if isinstance(block, ToolResultBlock)
    ]
    calls = [
        {
            "id": b.id,
            "function": {"name": b.name, "arguments": json.dumps(b.input, ensure_ascii=False)},
        }
        for b in blocks
        if isinstance(b, ToolUseBlock)
    ]
    thought = "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    text = _joined([block for block in blocks if isinstance(block, TextBlock)])
    own = {"role": role, "content": text, "reasoning_content": thought, "tool_calls": calls}
    return [*results, own] if text or calls or not results else results


def _joined(blocks: Sequence[TextBlock]) -> str:
    return "\n".join(block.text for block in blocks)
