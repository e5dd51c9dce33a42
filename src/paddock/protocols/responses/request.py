"""The body of `/v1/responses`, and how it reads as a chat request."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, TypeAdapter, field_validator

from paddock.protocols.fields import Fields, Part, unreadable
from paddock.protocols.openai.chat_request import MAX_MESSAGES, MAX_PARTS, ChatRequest, translated
from paddock.protocols.openai.parameters import BOOKKEEPING
from paddock.spec.requests import MAX_TOOLS, CacheSalt

Json = dict[str, Any]

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class ItemPart(Part):
    synonyms: ClassVar[Mapping[str, str]] = {"refusal": "text"}

    text: str


def _as_parts(content: Any) -> Any:
    if isinstance(content, list) and len(content) > MAX_PARTS:
        raise ValueError(f"At most {MAX_PARTS:,} parts may be sent")
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") not in _TEXT_PARTS:
            raise unreadable(part.get("type"))
    return [{"text": content}] if isinstance(content, str) else content


Parts = Annotated[
    list[ItemPart],
    Field(fail_fast=True),
    BeforeValidator(_as_parts, json_schema_input_type=str | list[Json]),
]


class MessageItem(Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(Part):
    content: Parts = []
    summary: Parts = []


class CallItem(Part):
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Part):
    call_id: str
    output: Parts


class ItemReference(Part):
    id: str


def _type_of(item: Any) -> Any:
    if not isinstance(item, dict):
        return None
    return item.get("type") or ("message" if "role" in item else "item_reference")


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(_type_of),
]
ITEM: TypeAdapter[Item] = TypeAdapter(Item)


class ResponseTool(Part):
    type: Literal["function"]  # the other kinds run on OpenAI's side
    name: str
    description: str | None = None
    parameters: Json | None = None


class NamedTool(Part):
    type: Literal["function"]
    name: str


class AllowedResponseTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class TextFormat(Fields):
    harmless = frozenset({"name", "description", "strict"})  # a schema is always enforced

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(default=None, alias="schema")


class TextOptions(Fields):
    harmless = frozenset({"verbosity"})

    format: TextFormat = TextFormat()


class ReasoningOptions(Fields):
    harmless = frozenset({"summary", "generate_summary", "context"})  # the whole thought is sent

    effort: str | None = None


class ResponseRequest(Fields):
    # `truncation` would only spare a conversation that is too long its 400.
    harmless = BOOKKEEPING | {"stream_options", "truncation", "max_tool_calls"}
    harmless_at: ClassVar[Mapping[str, Any]] = {"background": False, "context_management": []}

    model: str | None = Field(default=None, max_length=1024)
    input: list[Item] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    previous_response_id: str | None = Field(default=None, max_length=256)
    store: bool = True
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = (
        Field(default={}, max_length=16)
    )
    max_output_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    include: list[str] = Field(default=[], max_length=32, fail_fast=True)
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedResponseTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    stream: bool = False
    seed: int | None = None
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: CacheSalt | None = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _a_text_is_a_message(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def to_chat(self, history: Sequence[Json]) -> ChatRequest:
        """`history` has the messages of the earlier responses, and of `input`."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        form = self.text.format
        schema = {"schema": form.definition} if form.type == "json_schema" else None
        same = {"model", "temperature", "top_p", "top_logprobs", "parallel_tool_calls"}
        return translated(
            {
                **self.model_dump(
                    include=same | {"stream", "seed", "cache_salt", "user", "safety_identifier"}
                ),
                "metadata": self.metadata,
                # Its default keeps a response for a day, and asks for no turn to be stored.
                "store": self.store and "store" in self.model_fields_set,
                "messages": [*system, *history],
                "max_tokens": self.max_output_tokens,
                "logprobs": bool(self.top_logprobs)
                or "message.output_text.logprobs" in self.include,
                "tools": list(map(_function, self.tools)),
                "tool_choice": self._chat_tool_choice(),
                "response_format": {"type": form.type, "json_schema": schema},
                "reasoning_effort": self.reasoning.effort,
            }
        )

    def _chat_tool_choice(self) -> str | Json:
        if not isinstance(choice := self.tool_choice, AllowedResponseTools):
            return choice if isinstance(choice, str) else _function(choice)
        allowed = {"mode": choice.mode, "tools": list(map(_function, choice.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}


def chat_messages(items: Iterable[Item]) -> list[Json]:
    """A thought, the text after it and the calls after that make one message."""
    messages: list[Json] = []

    def reply(*unless_it_has: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless_it_has)):
            messages.append({"role": "assistant", "tool_calls": []})
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem(content=parts, summary=summary) if parts or summary:
                new = reply("reasoning_content", "content", "tool_calls")
                new["reasoning_content"] = _joined(parts or summary)
            case MessageItem(role="assistant"):
                reply("content")["content"] = _joined(item.content)
            case CallItem():
                function = {"name": item.name, "arguments": item.arguments}
                reply()["tool_calls"].append({"id": item.call_id, "function": function})
            case MessageItem():
                messages.append({"role": item.role, "content": _joined(item.content)})
            case CallOutputItem():
                result = {"tool_call_id": item.call_id, "content": _joined(item.output)}
                messages.append({"role": "tool", **result})
    return messages


def _function(tool: ResponseTool | NamedTool) -> Json:
    return {"type": "function", "function": tool.model_dump(exclude={"type"})}


def _joined(parts: Sequence[ItemPart]) -> str:
    return "\n".join(part.text for part in parts)
