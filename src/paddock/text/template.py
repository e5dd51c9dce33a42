"""A model's chat template: messages and tools to prompt text."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from paddock.errors import InvalidRequestError
from paddock.spec.requests import ChatPrompt, Message, Tool, ToolCall
from paddock.text import conversation
from paddock.text.call_formats import HERMES, KNOWN_FORMATS, CallFormat
from paddock.text.checks import check_length, check_nesting
from paddock.text.literals import Literals
from paddock.text.renderer import Renderer, TemplateError

# Templates are asked what they support by rendering these, not by reading their source.
_PROBE_TOOL = Tool(
    name="probe",
    description="Probes the template.",
    parameters={"type": "object", "properties": {"n": {"type": "integer", "description": "N."}}},
)
_PROBE_MESSAGES = (
    Message(role="user", content="Hello."),
    Message(role="assistant", tool_calls=(ToolCall(id="a" * 9, name="probe", arguments="{}"),)),
    Message(role="tool", content="Probed result.", tool_call_id="a" * 9),
)


class ChatTemplate:
    """Rendering blocks on another process."""

    def __init__(
        self, sources: Mapping[str, str], named_tokens: Mapping[str, str], literals: Literals
    ) -> None:
        self._source = sources.get("default") or next(iter(sources.values()))
        self._tool_source = sources.get("tool_use", self._source)
        self._named_tokens = named_tokens
        self._literals = literals
        self._renderer = Renderer()

    @property
    def call_format(self) -> CallFormat:
        """How the model is asked to write tool calls."""
        return self._own_call_format or HERMES

    def render(self, prompt: ChatPrompt, max_characters: int | None = None) -> str:
        """The text for the tokenizer, with the caller's own words marked as `Literals`."""
        check_length(sum(len(m.content or "") for m in prompt.messages), max_characters)
        self._check_options(prompt.template_options)
        for tool in prompt.tools:
            check_nesting(tool.parameters, "A tool's schema")
        source, variables = self._arrange(prompt)
        variables = self._marked(variables | prompt.template_options)
        for turn in variables["messages"]:  # some templates put nothing between two of them
            turn["content"] = self._literals.seal(turn["content"])
        try:
            return self._render(source, variables)
        except TemplateError as error:
            raise type(error)(self._literals.unmark(error.message), param=error.param) from None

    def close(self) -> None:
        self._renderer.close()

    def _arrange(self, prompt: ChatPrompt) -> tuple[str, dict[str, Any]]:
        tools = () if prompt.tool_choice == "none" else prompt.tools
        has_history = any(m.tool_calls or m.role == "tool" for m in prompt.messages)
        # A template kept for tool use is of no help to history that comes without tools.
        wants_own = bool(tools) or (has_history and self._tool_source == self._source)
        if wants_own and (own := self._own_call_format):
            return self._tool_source, {
                "messages": conversation.native_turns(prompt.messages, own.id_length),
                "tools": [conversation.tool_definition(tool) for tool in tools] or None,
            }
        turns = conversation.spelled_out_turns(prompt.messages)
        if tools:
            turns = conversation.with_tools_described(
                turns, tools, has_system_role=self.has_system_role
            )
        return self._source, {"messages": turns}

    def _render(self, source: str, variables: dict[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        return self._renderer.render(source, {**self._named_tokens, **defaults, **variables})

    def _marked(self, data: Any) -> Any:
        if isinstance(data, str):
            return self._literals.mark(data)
        if isinstance(data, dict):
            return {self._marked(key): self._marked(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self._marked(item) for item in data]
        return data

    def _check_options(self, options: Mapping[str, Any]) -> None:
        check_nesting(options, "A chat template option")
        if taken := sorted(options.keys() & {"messages", "tools", *self._named_tokens}):
            raise InvalidRequestError(
                f"{taken[0]!r} comes from the request or the model, "
                "and cannot be set as a chat template option."
            )

    @cached_property
    def _own_call_format(self) -> CallFormat | None:
        """None unless the template shows tools, calls in a known format, and their results."""
        text = self._probe(
            self._tool_source,
            messages=conversation.native_turns(_PROBE_MESSAGES, None),
            tools=[conversation.tool_definition(_PROBE_TOOL)],
        )
        if str(_PROBE_TOOL.description) not in text or str(_PROBE_MESSAGES[-1].content) not in text:
            return None
        return next((f for f in KNOWN_FORMATS if f.first_head(_PROBE_TOOL.name) in text), None)

    @cached_property
    def has_system_role(self) -> bool:
        system = {"role": "system", "content": "Probed instruction."}
        messages = [system, {"role": "user", "content": "Hello."}]
        return system["content"] in self._probe(self._source, messages=messages)

    @cached_property
    def must_alternate(self) -> bool:
        """Whether the user has to speak first, and nobody twice in a row."""
        roles = ("assistant", "user", "user")
        messages = [{"role": role, "content": f"Probed turn {i}."} for i, role in enumerate(roles)]
        text = self._probe(self._source, messages=messages)
        return not all(message["content"] in text for message in messages)

    def _probe(self, source: str, **variables: Any) -> str:
        try:
            return self._render(source, variables)
        except TemplateError:
            return ""
