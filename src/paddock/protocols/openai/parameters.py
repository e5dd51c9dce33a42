"""The parameters that both routes share, and the body of `/v1/completions`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PlainSerializer, PlainValidator, field_validator, model_validator

from paddock.character.best_of import Tuning
from paddock.protocols.fields import Fields
from paddock.spec.base import parse_json
from paddock.spec.requests import (
    MAX_CANDIDATES,
    MAX_TOP_LOGPROBS,
    CacheSalt,
    GenerateRequest,
    TextPrompt,
    TokenPrompt,
)
from paddock.spec.sampling import OpenAIDefaults, Sampling, Seed

MAX_LOGIT_BIASES = 4096
_WITH_DEFAULTS = frozenset(OpenAIDefaults.model_fields) - {"stop"}
MAX_CHOICES = 128  # prompts times `n`; a request takes one queue slot however many it has
DEFAULT_MAX_TOKENS = 16


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


# What OpenAI's routes take for its own billing and caches.
BOOKKEEPING = frozenset(
    {"service_tier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
# Role-play front ends send every setting that any server has. These are at rest.
_OTHER_SAMPLERS: dict[str, Any] = {
    **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z", "guidance_scale"), 1),
    **dict.fromkeys(("length_penalty", "num_beams", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("top_a", "epsilon_cutoff", "eta_cutoff", "skew", "smoothing_factor"), 0),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "penalty_alpha"), 0),
    **dict.fromkeys(("min_tokens", "min_length", "no_repeat_ngram_size", "max_tokens_second"), 0),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range", "repetition_decay"), 0),
    **dict.fromkeys(("nsigma", "top_n_sigma", "repeat_last_n"), (0, -1)),
    **dict.fromkeys(("use_beam_search", "early_stopping", "dynamic_temperature"), False),
    **dict.fromkeys(("do_sample", "add_bos_token", "include_reasoning"), True),
    **dict.fromkeys(("grammar", "grammar_string", "guided_grammar"), ""),
    **{name: {} for name in ("json_schema", "guided_json")},
    **{name: ([], "") for name in ("stop_token_ids", "custom_token_bans", "banned_strings")},
    "include_stop_str_in_output": False,
    "min_keep": (0, 1),
    "adaptive_target": (-0.01, -1),
}
# These only tune one of those, or are about the front end itself.
_IDLE_SETTINGS = frozenset(
    {"mirostat_tau", "mirostat_eta", "smoothing_curve", "adaptive_decay", "rep_pen_slope"}
    | {"negative_prompt", "n_probs", "speculative_ngram", "spaces_between_special_tokens"}
    | {"truncation_length", "num_ctx", "cache_prompt", "api_type", "api_server", "legacy_api"}
)
_SAMPLER_ORDER = ("temperature", "top_k", "top_p", "min_p", "xtc")


class Parameters(Fields, Sampling):
    harmless = BOOKKEEPING | _IDLE_SETTINGS | {"prediction"}
    harmless_at: ClassVar[Mapping[str, Any]] = _OTHER_SAMPLERS
    synonyms: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("max_new_tokens", "n_predict", "num_predict"), "max_tokens"),
        **dict.fromkeys(("rep_pen", "repeat_penalty"), "repetition_penalty"),
        "stopping_strings": "stop",
        "ban_eos_token": "ignore_eos",
    }

    model: str | None = Field(default=None, max_length=1024)
    n: int = Field(default=1, ge=1, le=MAX_CANDIDATES)
    stop: list[str] = Field(default=[], fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    sampler_seed: Seed | None = Field(default=None, description="With -1, `seed` is ignored")
    sampler_priority: list[str] = Field(default=[], max_length=64, fail_fast=True)
    cache_salt: CacheSalt | None = None
    user: Any = Field(default=None, description="The person, who keeps one side in a canary")
    safety_identifier: Any = Field(default=None, description="Used where `user` is not given")
    store: Any = Field(default=None, description="With true, the turn is stored")
    metadata: Any = Field(default=None, description="Kept with a stored turn")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_stop_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("top_k", mode="before")
    @classmethod
    def _minus_one_is_off(cls, top_k: Any) -> Any:
        return 0 if top_k == -1 else top_k

    @field_validator("dry_sequence_breakers", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _breakers_may_be_json_text(cls, breakers: Any) -> Any:
        return parse_json(breakers or "[]") if isinstance(breakers, str) else breakers

    @field_validator("sampler_priority")
    @classmethod
    def _check_order(cls, order: list[str]) -> list[str]:
        if [s for s in order if s in _SAMPLER_ORDER] != [s for s in _SAMPLER_ORDER if s in order]:
            raise ValueError(
                f"The order is always {', '.join(_SAMPLER_ORDER)}. See `temperature_last`"
            )
        return order

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MAX_LOGIT_BIASES:
            raise ValueError(f"At most {MAX_LOGIT_BIASES} tokens may have a bias")
        return biases

    def with_defaults(self, defaults: OpenAIDefaults | None) -> Self:
        if defaults is None:
            return self
        unset = defaults.model_dump(exclude_none=True, exclude=self.model_fields_set)
        return self.model_copy(update=unset | {"stop": [*self.stop, *defaults.stop]})

    @property
    def sampling(self) -> Sampling:
        settings = {name: getattr(self, name) for name in Sampling.model_fields}
        if self.sampler_seed is not None:
            settings["seed"] = None if self.sampler_seed == -1 else self.sampler_seed
        return Sampling(**settings)

    def seeded(self, seed: int | None) -> Self:
        return self.model_copy(update={"seed": seed, "sampler_seed": None})

    def tuning(self, max_tokens: int | None) -> Tuning:
        """For best-of-N under a recipe, which holds wherever the request says nothing."""
        given = self.sampling.model_dump(include=self.model_fields_set | {"seed"})
        return Tuning(given, max_tokens, tuple(filter(None, self.stop)))

    def common_fields(self) -> dict[str, Any]:
        """Those of a `GenerateRequest` that mean the same on both routes."""
        return {
            "sampling": self.sampling,
            "candidates": self.n,
            "stop": tuple(text for text in self.stop if text),
            "ignore_eos": self.ignore_eos,
            "skip_special_tokens": self.skip_special_tokens,
            "stream": self.stream,
            "left_to_model": _WITH_DEFAULTS - self.model_fields_set,
        }


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _read_prompts(value: Any) -> list[TextPrompt | TokenPrompt]:
    prompts = value if isinstance(value, list) and not _is_token_ids(value) else [value]
    if len(prompts) > MAX_CHOICES:
        raise ValueError(f"A request may have at most {MAX_CHOICES} prompts")
    if not all(isinstance(prompt, str) or (prompt and _is_token_ids(prompt)) for prompt in prompts):
        raise ValueError("Give a text, a non-empty list of token ids, or a list of either")
    return [
        TextPrompt(text=prompt) if isinstance(prompt, str) else TokenPrompt(token_ids=prompt)
        for prompt in prompts
    ]


def _write_prompts(prompts: list[TextPrompt | TokenPrompt]) -> list[str | list[int]]:
    return [each.text if isinstance(each, TextPrompt) else [*each.token_ids] for each in prompts]


class CompletionRequest(Parameters):
    harmless_at: ClassVar[Mapping[str, Any]] = {**Parameters.harmless_at, "suffix": ""}

    prompt: Annotated[
        list[TextPrompt | TokenPrompt],
        PlainValidator(
            _read_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]
        ),
        PlainSerializer(_write_prompts),
    ]
    max_tokens: int = Field(default=DEFAULT_MAX_TOKENS, ge=0)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: int = 1

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.best_of not in (1, self.n):
            raise ValueError("`best_of` is not supported unless it equals `n`")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"The number of prompts times `n` may be at most {MAX_CHOICES}")
        return self

    def to_requests(self) -> list[GenerateRequest]:
        common = self.common_fields()
        return [
            GenerateRequest(
                prompt=prompt,
                max_tokens=self.max_tokens,
                top_logprobs=self.logprobs,
                echo=self.echo,
                **common,
            )
            for prompt in self.prompt
        ]
