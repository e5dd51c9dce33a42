"""The form of a surface: Python, the commands and HTTP are all described in JSON Schema.

A surface maps a name, such as `Client.vote`, `paddock run` or `POST /decide`, to an entry. That
has what the caller gives as `takes`, the `order` of what may be given by position, and what the
caller gets as `gives`. An entry with a `type` is a record, which a `$ref` names.
"""

import enum
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel

Schema = dict[str, Any]
Surface = dict[str, dict[str, Any]]

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_PROSE = frozenset({"title", "description", "examples", "discriminator", "$defs", "$schema"})
_DATA = frozenset({"default", "enum", "const"})


def object_of(
    properties: Mapping[str, Schema], required: list[str], *, open: bool = False
) -> Schema:
    return {
        "type": "object",
        "properties": dict(properties),
        "required": required,
        "additionalProperties": open,
    }


class Records:
    """Gathers the records that a part of the surface refers to, under names that start alike."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.entries: Surface = {}

    def add_definitions(self, definitions: Mapping[str, Schema]) -> None:
        for name, schema in definitions.items():
            self.entries[f"{self._prefix} {name}"] = self.adopt(schema)

    def adopt(self, schema: Any) -> Any:
        """The schema without its prose, and with its references leading here."""
        if isinstance(schema, list):
            return [self.adopt(each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        self.add_definitions(schema.get("$defs", {}))
        kept = {key: value for key, value in schema.items() if key not in _PROSE}
        for key, value in kept.items():
            if key == "$ref":
                kept[key] = f"{self._prefix} {value.rpartition('/')[2]}"
            elif key == "properties":
                kept[key] = {name: self.adopt(each) for name, each in value.items()}
            elif key not in _DATA:
                kept[key] = self.adopt(value)
        return kept

    def schema_of(self, annotation: Any) -> Schema:
        """A class that JSON lacks, such as `Path` or `Iterator`, is a type of that name."""
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if annotation in (Any, object, inspect.Parameter.empty):
            return {}
        if annotation is None:
            return {"type": "null"}
        if origin in (typing.Union, types.UnionType):
            return {"anyOf": [self.schema_of(each) for each in arguments]}
        if origin is typing.Literal:
            return self.schema_of(type(arguments[0])) | {"enum": list(arguments)}
        if origin is Callable:
            return {"type": f"Callable with {len(arguments[0])} arguments"}
        if origin is not None:
            parts = [self.schema_of(each) for each in arguments if each is not ...]
            return {"type": origin.__name__, "prefixItems": parts}
        if isinstance(annotation, enum.EnumType):
            return {"type": "string", "enum": list(map(str, annotation))}
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            self.add_definitions({annotation.__name__: annotation.model_json_schema()})
            return {"$ref": f"{self._prefix} {annotation.__name__}"}
        return {"type": _JSON_TYPES.get(annotation) or annotation.__name__}
