"""What a model's folder says about text, under the Hub's file names."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from paddock import user_files
from paddock.errors import CheckpointError, PaddockError
from paddock.spec.model_folders import TOOL_TEMPLATE_FILE, flat_name
from paddock.spec.sampling import OpenAIDefaults

TEMPLATE_FILES = ("chat_template.jinja", flat_name(TOOL_TEMPLATE_FILE))
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES,
    "chat_template.json",
    "generation_config.json",
    "config.json",
)
MAX_TOKENIZER_BYTES = 256 * 2**20
MAX_CONFIG_BYTES = 32 * 2**20
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class TextFiles:
    """Reads the files of `TEXT_FILES`. Only `tokenizer.json` must exist."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer_config = self._read_json("tokenizer_config.json")

    def tokenizer_json(self) -> str:
        text = self._read("tokenizer.json", MAX_TOKENIZER_BYTES)
        if text is None:
            raise CheckpointError(
                f"{self._folder} has no tokenizer.json. To make one, load the tokenizer with "
                "transformers' AutoTokenizer and call save_pretrained on that folder."
            )
        return text

    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, as chat templates know them."""
        named = {}
        for config in (self._read_json("special_tokens_map.json"), self._tokenizer_config):
            for name, value in config.items():
                spelling = value.get("content") if isinstance(value, dict) else value
                if name.endswith("_token") and isinstance(spelling, str) and spelling:
                    named[name] = spelling
        return named

    def declared_end_ids(self) -> set[int]:
        """Every `eos_token_id` of the two configs, each of which may hold a list."""
        declared: set[int] = set()
        for name in ("generation_config.json", "config.json"):
            config = self._read_json(name)
            value, text_model = config.get("eos_token_id"), config.get("text_config")
            if value is None and isinstance(text_model, dict):
                value = text_model.get("eos_token_id")
            ids = [] if value is None else value if isinstance(value, list) else [value]
            if not all(isinstance(token_id, int) for token_id in ids):
                raise CheckpointError(
                    f"eos_token_id in {self._folder / name} must be a token id or a list of them."
                )
            declared.update(ids)
        return declared

    def generation_defaults(self) -> dict[str, Any]:
        """The sampling options and the `max_tokens` that the model's makers chose."""
        config = self._read_json("generation_config.json")
        given = {name: config.get(name) for name in _SAMPLING_KEYS}
        given["max_tokens"] = config.get("max_new_tokens")
        if config.get("do_sample") is False:
            given["temperature"] = 0
        if given["top_k"] == -1:
            given["top_k"] = 0
        # One at a time, since transformers loads a model that has a value out of range.
        usable: dict[str, Any] = {}
        for name, value in given.items():
            with suppress(ValidationError):
                checked = OpenAIDefaults.model_validate({name: value})
                usable |= checked.model_dump(include={name}, exclude_none=True)
        return usable

    def is_classifier(self) -> bool:
        return "ForSequenceClassification" in str(
            self._read_json("config.json").get("architectures")
        )

    def may_be_trls_reward_model(self) -> bool:
        """TRL ends plain text with EOS since it needs transformers 4.56. Nothing else tells."""
        version = re.findall(
            r"[0-9]{1,9}", str(self._read_json("config.json").get("transformers_version"))
        )
        return self.is_classifier() and [int(part) for part in version] >= [4, 56]

    def chat_templates(self) -> dict[str, str]:
        """Template sources by name. A lone template is named `default`."""
        default, for_tools = (self._read(name, MAX_CONFIG_BYTES) for name in TEMPLATE_FILES)
        if default and for_tools:
            return {"default": default, "tool_use": for_tools}
        found = (
            default
            or self._tokenizer_config.get("chat_template")
            or self._read_json("chat_template.json").get("chat_template")
            or {}
        )
        if isinstance(found, str):
            return {"default": found}
        if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
            found = {entry.get("name"): entry.get("template") for entry in found}
        if isinstance(found, dict) and all(isinstance(text, str) for text in found.values()):
            return found
        raise CheckpointError(
            f"The chat_template in {self._folder} must be a string, or a list of objects "
            "with a name and a template."
        )

    def _read(self, name: str, max_bytes: int) -> str | None:
        path = self._folder / name
        return read_text(path, max_bytes) if path.is_file() else None

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_object(path) if path.is_file() else {}


def read_text(path: Path, max_bytes: int = MAX_TOKENIZER_BYTES) -> str:
    """One of a model's files. Raises `CheckpointError`."""
    try:
        return user_files.read_text(path, what="file", max_bytes=max_bytes)
    except PaddockError as error:
        raise CheckpointError(error.message) from error


def read_object(path: Path) -> dict[str, Any]:
    """One of a model's JSON files. Some hold `Infinity`, which `parse_json` would refuse."""
    try:
        data = from_json(read_text(path, MAX_CONFIG_BYTES))
    except ValueError as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}). Correct it, or download the model again."
        ) from None
    if not isinstance(data, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Download the model again.")
    return data
