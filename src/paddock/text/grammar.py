"""JSON schemas and tool definitions as grammars, in llguidance's Lark dialect."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddock.errors import InvalidRequestError
from paddock.spec.requests import MAX_TOOLS, TOOL_NAME, ChatPrompt, Tool
from paddock.text.call_formats import CallFormat
from paddock.text.schemas import check_schema
from paddock.text.tokenizer import Tokenizer

# Room to indent, but not to write whitespace for ever.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
_ANY_TEXT = "/(?s:.*)/"
_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs"}


@dataclass(frozen=True)
class ToolChoice:
    """The calls that one reply may make."""

    tools: Sequence[Tool]
    required: bool
    parallel: bool


def tool_choice(prompt: ChatPrompt) -> ToolChoice | None:
    """None if the reply is to make no calls."""
    _check_tools(prompt.tools)
    if prompt.forced_tool is not None:
        forced = [tool for tool in prompt.tools if tool.name == prompt.forced_tool]
        if not forced:
            raise InvalidRequestError(
                f"tool_choice names {prompt.forced_tool[:128]!r}, which is not among the tools.",
                param="tool_choice",
            )
        return ToolChoice(forced, required=True, parallel=False)
    if prompt.tool_choice == "required" and not prompt.tools:
        raise InvalidRequestError("tool_choice 'required' needs tools.", param="tool_choice")
    if prompt.tool_choice == "none" or not prompt.tools:
        return None
    return ToolChoice(prompt.tools, prompt.tool_choice == "required", prompt.parallel_tool_calls)


def json_grammar(schema: dict[str, Any]) -> str:
    return f"start: {_json_rule(schema)}"


def tool_grammar(
    choice: ToolChoice, form: CallFormat, tokenizer: Tokenizer, answer: dict[str, Any] | None
) -> str:
    """A reply that makes no call follows the schema `answer`, or else is free text."""

    def literal(text: str) -> str:
        """Grammars name special tokens by id, since they are not text."""
        parts = re.split(r"(</?\w+>|\[[A-Z_]+\])", text)
        ids = [tokenizer.token_id(part) for part in parts]
        if not tokenizer.special_ids.intersection(ids):
            return json.dumps(text) if text else ""
        return " ".join(
            f"<[{i}]>" if i in tokenizer.special_ids else json.dumps(part)
            for part, i in zip(parts, ids, strict=True)
            if part
        )

    calls = (
        f"{literal(tool.name + form.middle)} {_json_rule(_arguments_schema(tool))}"
        for tool in choice.tools
    )
    more = f"({literal(form.between)} call)*" if choice.parallel and form.between else ""
    trigger, spelled = literal(form.trigger), json.dumps(form.trigger)
    rules = [
        f"calls: {literal(form.opening)} call {more} {literal(form.ending)}",
        "call: " + "\n  | ".join(calls),
    ]
    if choice.required:
        rules += [f"start: {trigger} calls"]
    elif answer is not None:
        if form.trigger.startswith("{"):
            raise InvalidRequestError(
                "This model writes tool calls as bare JSON, which cannot be told from a JSON "
                "answer. Leave out response_format, or set tool_choice to 'none' or 'required'.",
                param="response_format",
            )
        rules += [f"start: {trigger} calls | {_json_rule(answer)}"]
    elif not form.follows_text:
        rules += [
            f"start: {trigger} calls | TEXT",
            f"TEXT: {_ANY_TEXT} & ~({spelled} {_ANY_TEXT})",
        ]
    elif trigger != spelled:
        rules += [
            f"start: TEXT? ({trigger} calls)?",
            f"TEXT: {_ANY_TEXT} & ~({_ANY_TEXT} {spelled} {_ANY_TEXT})",
        ]
    else:
        rules += [
            "start: TEXT | triggered calls",
            f"triggered[lazy]: TEXT {spelled}",
            f"TEXT: {_ANY_TEXT}",
        ]
    return "\n".join(rules)


def _json_rule(schema: dict[str, Any]) -> str:
    check_schema(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise InvalidRequestError(
            f"The parameters of tool {tool.name!r} must be a schema of type 'object'.",
            param="tools",
        )
    # JSON Schema allows undeclared keys by default, but a function has no use for them.
    declared, required = schema.get("properties"), schema.get("required", [])
    if (
        schema.keys() <= _PLAIN_OBJECT_KEYWORDS
        and isinstance(declared, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in declared for name in required)
    ):
        return schema | {"additionalProperties": False}
    return schema


def _check_tools(tools: Sequence[Tool]) -> None:
    if len(tools) > MAX_TOOLS:
        raise InvalidRequestError(
            f"The request has {len(tools)} tools, and the limit is {MAX_TOOLS}.", param="tools"
        )
    names = [tool.name for tool in tools]
    for name in names:
        if not re.fullmatch(TOOL_NAME, name):
            raise InvalidRequestError(
                f"The tool name {name[:128]!r} must be 1 to 128 ASCII letters, digits or _.:/-",
                param="tools",
            )
        if names.count(name) > 1:
            raise InvalidRequestError(f"Two tools are named {name!r}.", param="tools")
