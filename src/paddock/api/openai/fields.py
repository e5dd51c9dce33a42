"""The rule for what a request may carry: nothing that would change the answer is dropped."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ConfigDict, model_validator

from paddock.spec.base import Record

_MAX_REPORTED_KEYS = 5


def _list_harmless(schema: dict[str, Any], fields: Any) -> None:
    schema["properties"] |= {key: {"description": "Ignored"} for key in sorted(fields.harmless)}
    schema["properties"] |= {
        key: {"const": value, "description": "Ignored, and refused at any other value"}
        for key, value in fields.harmless_at.items()
    }


class Fields(Record):
    """A null means the field's default. A key that is no field is refused unless it is harmless."""

    model_config = ConfigDict(json_schema_extra=_list_harmless)

    harmless: ClassVar[frozenset[str]] = frozenset()
    harmless_at: ClassVar[Mapping[str, Any]] = {}  # the one value at which a key changes nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kept = {
            key: value
            for key, value in data.items()
            if key not in cls.harmless and value is not None and value != cls.harmless_at.get(key)
        }
        # Pydantic builds an error for every unknown key, which is slow when there are thousands.
        if len(kept) > _MAX_REPORTED_KEYS:
            known = {field.alias or name for name, field in cls.model_fields.items()}
            for key in [key for key in kept if key not in known][_MAX_REPORTED_KEYS:]:
                del kept[key]
        return kept
