"""What an operator decides about the arena."""

import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field

from paddock.spec.base import Record

DEFAULT_JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RULE_FIELDS = (
    *("num_battles", "win_ratio", "family_friendly_score", "latency_p50"),
    *("best_of", "max_input_tokens", "max_output_tokens", "model_num_parameters"),
)
_RULE = re.compile(r"\s*(\w+)\s*(==|!=|>=|<=|>|<|=)\s*(\d*\.?\d+(?:e\d{1,2})?)\s*")


class Rule(NamedTuple):
    field: str
    comparison: str
    limit: str  # a number, as it was written

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _RULE.fullmatch(text[:200])):
            raise ValueError(f"{text[:64]!r} is not a rule such as max_output_tokens==64")
        field, comparison, limit = match.groups()
        if field not in RULE_FIELDS:
            raise ValueError(f"A rule cannot test {field}. Use one of {', '.join(RULE_FIELDS)}")
        return cls(field, "==" if comparison == "=" else comparison, limit)


def _check_rule(text: str) -> str:
    return "".join(Rule.parse(text))


class ArenaOptions(Record):
    judge: str = Field(default=DEFAULT_JUDGE, min_length=1)
    rubric_file: Path | None = None
    votes_per_minute: int = Field(default=60, ge=1, le=1_000_000)  # for each voter
    min_family_friendly: float | None = Field(default=None, ge=0, le=1)  # to be shown to people
    control_length: bool = False
    eligibility: tuple[Annotated[str, AfterValidator(_check_rule)], ...] = ("num_battles>=30",)
    retirement: Literal["on", "dry-run", "off"] = "on"
    retire_on_judge_votes: bool = False
    battle_quota: int = Field(default=10_000, ge=0)  # 0 is off
    keep_top: int = Field(default=3, ge=1)  # the ranks that the quota spares
    min_field: int = Field(default=3, ge=2)
