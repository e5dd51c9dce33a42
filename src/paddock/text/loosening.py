"""Takes out of a JSON schema what cannot guide sampling. `schema_check` holds a reply to that.

pydantic and zod write such keywords for ordinary types: a set, a record, a host's name.
"""

import re
from typing import Any

Schema = dict[str, Any]

_HOLDS_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_HOLDS_SCHEMAS |= {"anyOf", "allOf", "oneOf"}
_HOLDS_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_CANNOT_GUIDE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LARGEST_BOUND = 2**63
_GUIDING_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# pydantic's own formats, which come with no pattern.
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_STAND_INS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)},
    "base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
    "fraction": {"pattern": "^-?[0-9]+(/[1-9][0-9]*)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# An escape, a class, a group's opening or any other character.
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def loosened(schema: Any) -> Any:
    """Equal to the schema if all of it can guide."""
    if not isinstance(schema, dict):
        return [loosened(each) for each in schema] if isinstance(schema, list) else schema
    if schema.get("not") in ({}, True):
        return False
    loose: Schema = {}
    for key, value in schema.items():
        if key in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
            loose[key] = {name: loosened(each) for name, each in value.items()}
        elif key not in _CANNOT_GUIDE and not _is_huge_bound(key, value):
            loose[key] = loosened(value) if key in _HOLDS_SCHEMAS else value
    if "oneOf" in loose and "anyOf" not in loose:
        loose["anyOf"] = loose.pop("oneOf")
    if isinstance(loose.get("pattern"), str):
        loose["pattern"] = _without_assertions(loose["pattern"])
    if isinstance(name := loose.get("format"), str) and name not in _GUIDING_FORMATS:
        del loose["format"]
        loose = _FORMAT_STAND_INS.get(name, {}) | loose
    if isinstance(names := loose.pop("propertyNames", None), dict):
        loose |= _with_keys(loose, names)
    return loose


def _is_huge_bound(key: str, value: Any) -> bool:
    return key in _BOUNDS and isinstance(value, int | float) and abs(value) > _LARGEST_BOUND


def _with_keys(record: Schema, names: Schema) -> Schema:
    """A record's rule for its keys, in the keywords that can guide."""
    values = record.get("additionalProperties", True)
    if "properties" in record or "patternProperties" in record:
        return {}
    listed = [names["const"]] if "const" in names else names.get("enum")
    pattern = names.get("pattern")
    if isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        # As properties, each would repeat `values`.
        pattern = f"^({'|'.join(map(re.escape, listed))})$"
    if not isinstance(pattern, str):
        return {}
    return {
        "patternProperties": {_without_assertions(pattern): values},
        "additionalProperties": False,
    }


def _without_assertions(pattern: str) -> str:
    """It matches all that the pattern does. An automaton can neither look around nor refer back."""
    kept, depth = [], 0  # within a lookaround
    for piece in _REGEX_PIECE.findall(pattern):
        if depth or piece in _LOOKAROUNDS:
            depth += piece.startswith("(") - (piece == ")")
        elif re.fullmatch(r"\\[1-9k]", piece):
            return ""
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)
