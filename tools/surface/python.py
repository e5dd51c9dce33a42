"""The Python surface: the exports, their signatures and fields, and the errors."""

import inspect
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pydantic import BaseModel

import paddock
from tools.surface.schemas import Records, Surface, object_of

# Records have other methods, which are the server's.
RECORD_METHODS = {"Conversation": ("followed_by",)}


def public_methods(kind: type) -> dict[str, Callable[..., Any]]:
    """In the order of their definition. The constructor is `__init__`."""
    if issubclass(kind, BaseModel):
        return {name: getattr(kind, name) for name in RECORD_METHODS.get(kind.__name__, ())}
    return {
        name: getattr(kind, name)
        for base in kind.__mro__[:-1]
        for name, value in vars(base).items()
        if inspect.isfunction(value) and (name[0] != "_" or name in ("__init__", "__enter__"))
    }


def error_classes(module: ModuleType = paddock.errors) -> list[type[paddock.PaddockError]]:
    classes = (each for each in vars(module).values() if isinstance(each, type))
    return [each for each in classes if issubclass(each, paddock.PaddockError)]


def describe(package: ModuleType = paddock) -> Surface:
    records = Records("Python record")
    surface: Surface = {}
    for name in package.__all__:
        export = getattr(package, name)
        surface[f"paddock.{name}"] = {}
        if isinstance(export, ModuleType):
            surface |= {f"paddock.{name}.{e.__name__}": _error(e) for e in error_classes(export)}
        elif isinstance(export, type) and not issubclass(export, Exception):
            surface[f"paddock.{name}"] = {"gives": records.schema_of(export)}
            for method, function in public_methods(export).items():
                surface[f"paddock.{name}.{method}"] = _method(function, records)
    return surface | records.entries


def _method(function: Callable[..., Any], records: Records) -> dict[str, Any]:
    hints = typing.get_type_hints(function)
    _, *parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind != each.VAR_KEYWORD]
    properties = {each.name: records.schema_of(hints.get(each.name, Any)) for each in named}
    for each in named:
        if each.default is not each.empty and not callable(each.default):
            properties[each.name]["default"] = each.default
    required = [each.name for each in named if each.default is each.empty]
    return {
        "takes": object_of(properties, required, open=len(named) < len(parameters)),
        "order": [each.name for each in named if each.kind != each.KEYWORD_ONLY],
        "gives": records.schema_of(hints.get("return", Any)),
    }


def _error(kind: type[paddock.PaddockError]) -> dict[str, Any]:
    facts = {
        "code": [kind.code],
        "status": [kind.status],
        "caught as": [base.__name__ for base in kind.__mro__],
    }
    return {"gives": object_of({name: {"enum": values} for name, values in facts.items()}, [])}
