"""The body of `/v1/chat/completions`: messages, tools and the form of the reply."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from paddock.errors import InvalidRequestError
from paddock.protocols.fields import Fields, Part, unreadable
from paddock.protocols.openai.parameters import Parameters
from paddock.spec.base import describe_problems
from paddock.spec.requests import (
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    THINKING_SWITCHES,
    TOOL_NAME,
    ChatPrompt,
    GenerateRequest,
    Message,
    ReasoningEffort,
    Tool,
    ToolCall,
)
from paddock.spec.templates import PromptFormat

MAX_MESSAGES = 4096
MAX_PARTS = 8192  # in lists of content and of tool calls, which are checked on the event loop


class TextPart(Part):
    synonyms: ClassVar[Mapping[str, str]] = {"refusal": "text"}

    type: Literal["text", "refusal"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, part: Any) -> Any:
        if isinstance(part, dict) and (kind := part.get("type", "text")) not in ("text", "refusal"):
            raise unreadable(kind)
        return part


class CalledFunction(Part):
    name: str
    arguments: str = "{}"


class PastToolCall(Part):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class OpenAIMessage(Part):
    harmless_at: ClassVar[Mapping[str, Any]] = {"audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        Annotated[list[TextPart], Field(fail_fast=True)] | None,
        BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart] | None),
    ] = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(default=None, description="Another name for `reasoning_content`")
    name: str | None = None
    tool_calls: list[PastToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: CalledFunction | None = None  # the older form of one tool call

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role not in ("assistant", "function") and self.content is None:
            raise ValueError(f"A {self.role} message needs `content`")
        if self.role != "assistant" and (self.tool_calls or self.function_call):
            raise ValueError("Only an assistant message may have `tool_calls`")
        if self.role != "assistant" and (self.reasoning_content or self.reasoning):
            raise ValueError("Only an assistant message may have `reasoning_content`")
        return self

    def to_message(self) -> Message:
        text = None if self.content is None else "\n".join(part.text for part in self.content)
        calls = [(call.id, call.function) for call in self.tool_calls]
        # In the older form, a call and its result go by the function's name.
        calls += [(self.function_call.name, self.function_call)] if self.function_call else []
        return Message.model_validate(
            {
                "role": {"developer": "system", "function": "tool"}.get(self.role, self.role),
                "content": text or self.refusal or text,
                "reasoning_content": self.reasoning_content or self.reasoning or None,
                "name": self.name,
                "tool_calls": [ToolCall(id=id, **dict(function)) for id, function in calls],
                "tool_call_id": self.name if self.role == "function" else self.tool_call_id,
            }
        )


class NamedSchema(Fields):
    harmless = frozenset({"name", "description", "strict"})  # a schema is always enforced

    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("Give `json_schema` when the type is `json_schema`, and only then")
        return self

    def to_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Function(Part, Tool):
    name: str = Field(pattern=TOOL_NAME)


class FunctionTool(Part):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ToolSubset(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _kind_of_choice(choice: Any) -> str:
    """As it is read, and as it is written into a stored turn."""
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "mode" if isinstance(choice, str) else "subset" if kind == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[FunctionTool, Tag("named")]
    | Annotated[ToolSubset, Tag("subset")],
    Discriminator(_kind_of_choice),
]


class ChatRequest(Parameters):
    harmless = Parameters.harmless | {"verbosity"}
    harmless_at: ClassVar[Mapping[str, Any]] = {
        **Parameters.harmless_at,
        "best_of": 1,
        "echo": False,
        "modalities": ["text"],
    }

    messages: list[OpenAIMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    function_call: Literal["none", "auto"] | Function = "auto"  # these two are the older forms
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False

    @field_validator(
        "reasoning_effort",
        mode="before",
        json_schema_input_type=ReasoningEffort | Literal["xhigh", "max"] | None,
    )
    @classmethod
    def _high_is_the_most(cls, effort: Any) -> Any:
        return "high" if effort in ("xhigh", "max") else effort

    @field_validator("messages", mode="before")
    @classmethod
    def _limit_parts(cls, messages: Any) -> Any:
        objects = [m for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []
        values = (message.get(key) for message in objects for key in ("content", "tool_calls"))
        if sum(len(value) for value in values if isinstance(value, list)) > MAX_PARTS:
            raise ValueError(f"At most {MAX_PARTS:,} content parts and tool calls may be sent")
        return messages

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("`max_tokens` and `max_completion_tokens` differ. Give only one")
        for switch in THINKING_SWITCHES:
            is_off = self.reasoning_effort == "none"
            if self.reasoning_effort and self.chat_template_kwargs.get(switch) is is_off:
                raise ValueError(
                    f"`reasoning_effort` and `chat_template_kwargs.{switch}` disagree on whether "
                    "the model is to think. Give only one"
                )
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("With `continue_final_message`, `add_generation_prompt` must be false")
        if self.continue_final_message and self.response_format.to_schema():
            raise ValueError("A schema holds a whole reply, so it cannot go with a begun one")
        if self.functions and self.tools:
            raise ValueError("`functions` is the older form of `tools`. Give only one")
        self._tool_fields()
        return self

    def _tool_fields(self) -> dict[str, Any]:
        """Those of a `ChatPrompt`."""
        functions = self.functions or [tool.function for tool in self.tools]
        tools = {each.name: Tool(**dict(each)) for each in functions}
        choice = self.function_call if self.functions else self.tool_choice
        choice = choice.function if isinstance(choice, FunctionTool) else choice
        mode: str
        if isinstance(choice, ToolSubset):
            allowed = choice.allowed_tools
            mode, named = allowed.mode, [each.function.name for each in allowed.tools]
        elif isinstance(choice, str):
            mode, named = choice, list(tools)
        else:
            mode, named = "required", [choice.name]
        if len(tools) < len(functions):
            raise ValueError("Two of the `tools` have the same name")
        if unknown := [name for name in named if name not in tools]:
            raise ValueError(f"`tool_choice` names {unknown[0]}, which is not in `tools`")
        if mode == "required" and not named:
            raise ValueError("`tool_choice` requires a tool call, but there are no `tools`")
        forced = choice.name if isinstance(choice, Function) else None
        return {
            "tools": tuple(tool for name, tool in tools.items() if forced or name in named),
            "tool_choice": mode,
            "forced_tool": forced,
            "parallel_tool_calls": self.parallel_tool_calls and not self.functions,
        }

    def to_prompt(self, prompt_format: PromptFormat | None = None) -> ChatPrompt:
        return ChatPrompt(
            messages=tuple(message.to_message() for message in self.messages),
            reasoning_effort=self.reasoning_effort,
            template_options=self.chat_template_kwargs,
            prompt_format=prompt_format,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            **self._tool_fields(),
        )

    def to_request(self, prompt_format: PromptFormat | None = None) -> GenerateRequest:
        fields = self.common_fields()
        if self.max_completion_tokens:
            fields["left_to_model"] -= {"max_tokens"}
        return GenerateRequest(
            prompt=self.to_prompt(prompt_format),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            json_schema=self.response_format.to_schema(),
            **fields,
        )


def translated(fields: Mapping[str, Any]) -> ChatRequest:
    """For another protocol's request, once it has been put into these terms."""
    try:
        return ChatRequest.model_validate(fields)
    except ValidationError as error:
        message, param = describe_problems(error.errors())
        raise InvalidRequestError(message, param=param) from None
