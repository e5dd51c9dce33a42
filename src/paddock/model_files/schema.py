"""The JSON schema of Paddock's own model files, for editors."""

from typing import Any

from paddock.spec.submission import Submission


def model_file_schema() -> dict[str, Any]:
    model = Submission.model_json_schema()
    definitions = model.pop("$defs") | {"Submission": model}
    one = {"$ref": "#/$defs/Submission"}
    listed = {"type": "array", "items": {"anyOf": [one, {"type": "string"}]}, "minItems": 1}
    several = {
        "type": "object",
        "properties": {"models": listed},
        "required": ["models"],
        "additionalProperties": False,
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Paddock model file",
        "anyOf": [one, several],
        "$defs": definitions,
    }
