"""The pieces of Markdown that the references share."""

import inspect
import json
import re
from collections.abc import Iterable, Sequence

from tools.surface.schemas import Schema

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_SIZES = {"Length": "characters", "Items": "items", "Properties": "keys"}


def anchor(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def prose(docstring: str | None) -> str:
    return inspect.cleandoc(docstring or "")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty without rows. A column that has nothing in it is left out."""
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    used = [index for index in range(len(header)) if any(row[index] for row in cells)]
    lines = [header, ["---"] * len(header), *cells] if cells else []
    return "\n".join(f"| {' | '.join(line[index] for index in used)} |" for line in lines)


def fields_table(schema: Schema, records_page: str = "") -> str:
    """`records_page` is where the records that it names are described."""
    rows = [
        (
            f"`{name}`",
            type_name(field, records_page),
            "required" if name in schema.get("required", ()) else _default(field),
            field.get("description", ""),
        )
        for name, field in schema.get("properties", {}).items()
    ]
    return table(("Field", "Type", "Default", "Meaning"), rows)


def type_name(schema: Schema, records_page: str = "") -> str:
    def name(part: Schema) -> str:
        return type_name(part, records_page)

    if "$ref" in schema:
        record = schema["$ref"].rpartition("/")[2]
        return f"[{record}]({records_page}#{anchor(record)})"
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(dict.fromkeys(map(name, options)))
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        return ", ".join(f"`{value}`" for value in values)
    kind = schema.get("type", "any JSON")
    if schema.get("format") in ("date", "date-time"):
        kind = schema["format"]
    limits = f" ({', '.join(found)})" if (found := list(_limits(schema))) else ""
    if parts := schema.get("prefixItems"):
        return f"list of {len(parts)}, each {name(parts[0])}"
    if schema.get("items"):
        return f"list{limits} of {name(schema['items'])}"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"map{limits} to {name(values)}"
    return f"{kind}{limits}"


def _limits(schema: Schema) -> Iterable[str]:
    for key, sign in _BOUNDS.items():
        if key in schema and abs(schema[key]) < 2**53:  # past that, it only fits a database column
            yield f"{sign} {schema[key]:,.12g}"
    for key, unit in _SIZES.items():
        least, most = schema.get(f"min{key}"), schema.get(f"max{key}")
        if most is not None:
            yield f"{f'{least} to' if least else 'up to'} {most:,} {unit}"
        elif least:
            yield "not empty" if least == 1 else f"{least} or more {unit}"


def _default(field: Schema) -> str:
    default = field.get("default")
    return "" if default is None or isinstance(default, dict) else f"`{json.dumps(default)}`"
