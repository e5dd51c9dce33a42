"""The body of `/v1/completions`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PlainValidator, model_validator

from paddock.api.openai.parameters import Parameters
from paddock.spec.requests import MAX_TOP_LOGPROBS, GenerateRequest, TextPrompt, TokenPrompt

MAX_CHOICES = 128  # prompts times `n`; a request takes one queue slot however many it has
DEFAULT_MAX_TOKENS = 16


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


class CompletionRequest(Parameters):
    harmless_at: ClassVar[Mapping[str, Any]] = {**Parameters.harmless_at, "suffix": ""}

    prompt: Annotated[
        list[TextPrompt | TokenPrompt],
        PlainValidator(
            _read_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]
        ),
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
