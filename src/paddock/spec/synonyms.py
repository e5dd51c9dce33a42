"""Fields that have a second name, which pydantic leaves out of a JSON schema."""

from typing import Any

from pydantic import AliasChoices, BaseModel


def list_synonyms(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """For a model's `json_schema_extra`."""
    properties = schema["properties"]
    for name, field in model.model_fields.items():
        if isinstance(field.validation_alias, AliasChoices) and name in properties:
            for synonym in field.validation_alias.choices[1:]:
                properties[synonym] = properties[name] | {"description": f"The same as `{name}`"}
