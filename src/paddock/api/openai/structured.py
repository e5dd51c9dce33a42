"""How a chat request asks for JSON or for tool calls."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from paddock.api.openai.fields import Fields
from paddock.spec.requests import TOOL_NAME, Tool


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


class Function(Fields, Tool):
    harmless = frozenset({"strict"})

    name: str = Field(pattern=TOOL_NAME)


class FunctionTool(Fields):
    harmless = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function

    def to_tool(self) -> Tool:
        return Tool(**dict(self.function))
