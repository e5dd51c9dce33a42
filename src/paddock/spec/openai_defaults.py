"""A model file's generation defaults, which replace OpenAI's on the `/v1` routes."""

from typing import Annotated

from pydantic import Field

from paddock.spec.base import Record


class OpenAIDefaults(Record):
    """Each applies where a request leaves it out. `stop` is added to a request's own."""

    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    max_tokens: int | None = Field(default=None, ge=1)
    stop: tuple[Annotated[str, Field(min_length=1, max_length=256)], ...] = Field(
        (), max_length=16, fail_fast=True
    )
