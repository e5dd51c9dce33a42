"""How a token is drawn from a model's logits."""

from typing import Annotated

from pydantic import Field

from paddock.spec.base import Record

MAX_BREAKERS = 64
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]


class Sampling(Record):
    """Applied in this order: penalties, DRY, bias, temperature, top-k, top-p, min-p, XTC."""

    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=0)  # 0 is off
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Seed | None = None
    temperature_last: bool = False  # after min-p, so that it does not change which tokens are kept
    # DRY lowers a token that would lengthen a repeat of n tokens, by
    # multiplier * base ** (n - allowed_length). No repeat reaches across a breaker.
    dry_multiplier: float = Field(default=0.0, ge=0, le=100)
    dry_base: float = Field(default=1.75, ge=1, le=100)
    dry_allowed_length: int = Field(default=2, ge=1, le=1000)
    dry_penalty_last_n: int = Field(default=0, ge=-1)  # tokens searched; 0 and -1 are all
    dry_sequence_breakers: tuple[Annotated[str, Field(min_length=1, max_length=64)], ...] = Field(
        ("\n", ":", '"', "*"), max_length=MAX_BREAKERS, fail_fast=True
    )
    # In this share of the draws, XTC drops all but the least likely of the tokens that reach its
    # threshold.
    xtc_probability: float = Field(default=0.0, ge=0, le=1)
    xtc_threshold: float = Field(default=0.1, ge=0, le=1)

    @property
    def own_settings(self) -> list[str]:
        """Those in use that only Paddock's own sampler has."""
        in_use = {
            "dry_multiplier": self.dry_multiplier,
            "xtc_probability": self.xtc_probability,
            "temperature_last": self.temperature_last and self.temperature not in (0, 1),
        }
        return [name for name, is_used in in_use.items() if is_used]


class OpenAIDefaults(Record):
    """A model file's defaults, which replace OpenAI's on the `/v1` routes.

    Each applies where a request leaves it out. `stop` is added to a request's own.
    """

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
