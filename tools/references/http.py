"""The reference of the routes, from the OpenAPI document."""

from collections.abc import Iterator

from tools.references.markdown import fields_table, prose, table, type_name
from tools.surface.routes import Json, json_schema, operations

_OPENING = """\
# HTTP routes

This page lists every route, and then the records that they take and give. A running server has the
same at `GET /openapi.json`, for tools that read OpenAPI.

Bodies are JSON, and every failure is an [ErrorBody](#errorbody). [Keys](api.md#keys) and
[errors](api.md#errors) work in the same way on every route."""


def page(document: Json) -> Iterator[str]:
    yield _OPENING
    groups: dict[str, list[tuple[str, ...]]] = {}
    for name, operation in operations(document):
        groups.setdefault(operation["tags"][0], []).append(_row(name, operation))
    for group, rows in groups.items():
        yield f"## {group}"
        yield table(("Route", "Does", "Takes", "Gives"), rows)
    yield "## Records"
    for name, schema in document["components"]["schemas"].items():
        yield f"### {name}"
        yield prose(schema.get("description"))
        yield fields_table(schema)


def _row(name: str, operation: Json) -> tuple[str, ...]:
    query = [each for each in operation.get("parameters", ()) if each["in"] == "query"]
    takes = [f"`?{each['name']}`: {_without_null(type_name(each['schema']))}" for each in query]
    if body := json_schema(operation.get("requestBody", {})):
        takes.append(_without_null(type_name(body)))
    reply = json_schema(operation["responses"]["200"])
    does = f"{operation['summary']}. {operation.get('description', '')}"
    return f"`{name}`", does, "; ".join(takes), type_name(reply) if reply else ""


def _without_null(name: str) -> str:
    return name.removesuffix(" or null")
