"""What a developer submits, and the id that it is given."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AliasChoices,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from paddock.errors import InvalidRequestError
from paddock.spec.base import (
    ONE_LINE,
    SIMPLE_NAME,
    Record,
    describe_problems,
    list_synonyms,
    pasted_secret,
)
from paddock.spec.character import Recipe
from paddock.spec.deployment import Autoscaling, BackendChoice, ModelInfo, RemoteModel, Resources
from paddock.spec.hub_addresses import with_addresses_read
from paddock.spec.quantization import Quantization
from paddock.spec.sampling import OpenAIDefaults
from paddock.spec.templates import PromptFormat, has_placeholder

DEFAULT_REWARD_MODEL = "default"
DEFAULT_ARENA = "default"
MAX_BLEND_MEMBERS = 32

_Line = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, pattern=ONE_LINE)]
ModelRepo = Annotated[_Line, Field(max_length=1024)]
Name = Annotated[_Line, Field(max_length=200)]
ArenaName = Annotated[str, Field(pattern=SIMPLE_NAME)]

MAX_ID_LENGTH = 32
REPLY_ID = r"^[a-z]{1,16}-[0-9a-f]{16}-([a-z0-9_-]{1,64})$"


class Submission(Recipe):
    """A model, and how to serve it. Its secrets are never shown or sent back."""

    model_config = ConfigDict(hide_input_in_errors=True, json_schema_extra=list_synonyms)

    model_repo: ModelRepo  # a Hub id or address, a folder on the server, or the name of an upload
    revision: Name | None = None
    base: Name | None = None  # for an adapter: the submission that it was trained on
    merge: bool = False  # an adapter into its base, which is faster for a single busy adapter
    ignore_adapter: bool = False  # serve the whole weights that lie beside one
    model_name: Name | None = None
    hf_auth_token: SecretStr | None = Field(
        default=None, exclude=True, validation_alias=AliasChoices("hf_auth_token", "hf_token")
    )
    upload: str | None = Field(default=None, pattern=r"^upload-[0-9a-f]{32}$")
    remote: RemoteModel | None = None
    quantization: Quantization | None = None  # None: the server's, or else the backend's
    backend: BackendChoice | None = Field(
        default=None, validation_alias=AliasChoices("backend", "platform")
    )
    reward_model: ModelRepo = DEFAULT_REWARD_MODEL
    resources: Resources = Resources()
    autoscaling: Autoscaling = Autoscaling()
    arena: ArenaName | None = DEFAULT_ARENA
    max_context: int | None = Field(default=None, ge=2, le=1 << 24)  # --max-context beats it
    # On the /v1 routes, these replace the chat template and OpenAI's defaults.
    prompt_format: PromptFormat | None = None
    openai_defaults: OpenAIDefaults | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_the_remote_model(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("remote"), dict):
            return given | {"remote": {"model": given.get("model_repo")} | given["remote"]}
        return given

    @model_validator(mode="before")
    @classmethod
    def _read_hub_addresses(cls, given: Any) -> Any:
        return with_addresses_read(given) if isinstance(given, dict) else given

    @field_validator("hf_auth_token")
    @classmethod
    def _check_token(cls, token: SecretStr | None) -> SecretStr | None:
        return pasted_secret(token, "token", 4096)

    @field_validator("reward_model", mode="before")
    @classmethod
    def _null_is_the_default(cls, name: Any) -> Any:
        return DEFAULT_REWARD_MODEL if name is None else name

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if self.remote is None and self.backend == "openai":
            raise ValueError("The openai backend needs `remote`, with the server's `url`")
        if self.remote is not None and self.backend not in (None, "auto", "openai"):
            raise ValueError("Only the openai backend takes `remote`")
        if self.remote is not None and (self.upload or self.revision or self.quantization):
            raise ValueError("A `remote` model has no `upload`, `revision` or `quantization`")
        return self

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Raises `InvalidRequestError`, naming every problem."""
        try:
            return cls.model_validate(dict(fields))
        except ValidationError as error:
            message, param = describe_problems(error.errors())
            raise InvalidRequestError(message, param=param) from None

    def require_messages_shown(self) -> None:
        """Apart from validation, since a stored submission that breaks the rule must still open."""
        needed = {"prompt_format.user": (self.prompt_format, "instruction")} | {
            f"{name}.{speaker}_template": (getattr(self, name), "message")
            for name in ("formatter", "reward_formatter")
            for speaker in ("user", "bot")
        }
        for place, (templates, name) in needed.items():
            if templates and not has_placeholder(getattr(templates, place.split(".")[1]), name):
                raise InvalidRequestError(
                    f"{place}: It has no {{{name}}}, so the model would never see what was "
                    "written. Add that.",
                    param=place,
                )

    def fitted_to(self, info: ModelInfo) -> Self:
        """With both token limits set: those left unset shrink to fit the model and its cache."""
        given = self.generation_params
        room = min(info.max_context, info.kv_capacity_tokens or info.max_context)
        asked = (given.max_input_tokens or 1) + (given.max_output_tokens or 1)
        return self.fitted(room if asked <= room else info.max_context)

    def dump_with_secrets(self) -> dict[str, Any]:
        """For the request that submits it alone."""
        dump = self.model_dump(mode="json")
        if self.hf_auth_token:
            dump["hf_auth_token"] = self.hf_auth_token.get_secret_value()
        if self.remote and self.remote.api_key:
            dump["remote"]["api_key"] = self.remote.api_key.get_secret_value()
        return dump


class Blend(Record):
    """Each turn is answered by one of `submissions`, picked at random."""

    submissions: tuple[Name, ...] = Field(
        min_length=2, max_length=MAX_BLEND_MEMBERS, fail_fast=True
    )
    model_name: Name | None = None
    arena: ArenaName | None = DEFAULT_ARENA

    @field_validator("submissions")
    @classmethod
    def _are_distinct(cls, members: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(members)) < len(members):
            raise ValueError("A submission is named twice")
        return members


def slugify(name: str) -> str:
    """Lower-case letters, digits and dashes; never empty, and never starting with a dash."""
    return re.sub(r"[^a-z0-9]", "-", name.lower()).lstrip("-") or "model"


def submission_id(name: str, version: int, *, keep_end: bool = False) -> str:
    """The id of a name's `version`th submission: short, and safe in a URL or a file name.

    A long name is cut and gains a hash. `keep_end` suits folders, whose names differ at the end.
    """
    slug = slugify(name)
    if len(whole := f"{slug}_v{version}") <= MAX_ID_LENGTH:
        return whole
    digest = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()
    suffix = f"_{int(digest, 16) % 100_000}_v{version}"
    room = MAX_ID_LENGTH - len(suffix)
    return (slugify(slug[-room:]) if keep_end else slug[:room]) + suffix


def new_reply_id(prefix: str, writer: str) -> str:
    """It names the submission, so that any server can credit feedback, with no reply stored."""
    return f"{prefix}-{secrets.token_hex(8)}-{writer}"


def writer_of_reply(reply_id: str) -> str | None:
    match = re.fullmatch(REPLY_ID, reply_id)
    return match[1] if match else None
