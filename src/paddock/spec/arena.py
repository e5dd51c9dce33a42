"""Battles, votes, feedback, the leaderboard, and what an operator decides about them."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, AliasChoices, ConfigDict, Field, model_validator

from paddock.spec.base import Record, list_synonyms
from paddock.spec.character import Conversation
from paddock.spec.judging import JudgeCheck, JudgeReport
from paddock.spec.submission import REPLY_ID, ArenaName

MAX_COMMENT_CHARACTERS = 10_000
MAX_EDIT_CHARACTERS = 100_000
MAX_CONVERSATIONS = 10_000
MAX_RUBRIC_CHARACTERS = 4000
DEFAULT_JUDGED_BATTLES = 64
MAX_JUDGED_BATTLES = 2000

Winner = Literal["left", "right", "tie"]
Source = Literal["people", "judge"]  # a judge's votes are model-labelled, and are rated apart
FeedbackKind = Literal["comments", "up", "down"]
Provisional = Literal["unbeaten", "winless", "unconnected"]  # the prior alone keeps it finite
Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")]

RULE_FIELDS = (
    *("num_battles", "win_ratio", "family_friendly_score", "latency_p50"),
    *("best_of", "max_input_tokens", "max_output_tokens", "model_num_parameters"),
)
_RULE = re.compile(r"\s*(\w+)\s*(==|!=|>=|<=|>|<|=)\s*(\d*\.?\d+(?:e\d{1,2})?)\s*")


class BattleRequest(Conversation):
    user_id: Name | None = None  # the app's own name for the person who will vote
    arena: ArenaName | None = None
    pair: tuple[Name, Name] | None = None  # their sides are still drawn at random

    @property
    def conversation(self) -> Conversation:
        return Conversation(**{name: getattr(self, name) for name in Conversation.model_fields})


class Battle(Record):
    """Two replies, and nothing that says whose they are."""

    battle_id: str
    arena: str
    left: str
    right: str
    input_was_cut: bool = False  # one of the models did not read all of the conversation


class Vote(Record):
    model_config = ConfigDict(json_schema_extra=list_synonyms)

    winner: Winner = Field(validation_alias=AliasChoices("winner", "vote"))
    user_id: Name | None = None


class VoteResult(Record):
    battle_id: str
    winner: Winner
    left_model: str
    right_model: str
    # Their `model_name`, where they have one:
    left_name: str | None = None
    right_name: str | None = None


class VotedBattle(Record):
    battle_id: str
    arena: str
    source: Source
    voter: str  # a pseudonym, or the judge's name
    voted_at: datetime
    conversation: Conversation
    left: str
    right: str
    winner: Winner
    left_reply: str
    right_reply: str
    panel: str | None = None  # for a judge's vote


class BattlePage(Record):
    battles: tuple[VotedBattle, ...]
    next: int | None  # pass it as `after` for the next page


class EvaluationOrder(Record):
    """Background work to do on a submission. All but `tasks` is about its judged battles."""

    # None: all that can run.
    tasks: tuple[Literal["profile", "safety", "battles"], ...] | None = Field(None, fail_fast=True)
    battles: int = Field(default=DEFAULT_JUDGED_BATTLES, ge=1, le=MAX_JUDGED_BATTLES)
    # With none, its whole arena.
    opponents: tuple[Name, ...] = Field(default=(), max_length=1000, fail_fast=True)
    # Used in turn. With none, the built-in ones are.
    conversations: tuple[Conversation, ...] = Field(
        default=(), max_length=MAX_JUDGED_BATTLES, fail_fast=True
    )
    rubric: str | None = Field(default=None, min_length=1, max_length=MAX_RUBRIC_CHARACTERS)


class FeedbackRequest(Record):
    thumbs_up: bool = False  # it may be left out with an edit or a regeneration
    comment: str = Field(default="", max_length=MAX_COMMENT_CHARACTERS)
    reply: str = Field(default="", max_length=MAX_COMMENT_CHARACTERS)  # the one that it is about
    reply_id: str | None = Field(default=None, max_length=256)  # that reply's `id`
    edited_reply: str | None = Field(default=None, max_length=MAX_EDIT_CHARACTERS)
    replaced_by: str | None = Field(default=None, pattern=REPLY_ID)  # the regenerated reply's `id`
    user_id: Name | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        is_correction = bool(self.edited_reply or self.replaced_by)
        if not (is_correction or "thumbs_up" in self.model_fields_set):
            raise ValueError("Give `thumbs_up`, `edited_reply` or `replaced_by`")
        if is_correction and self.reply_id is None:
            raise ValueError(
                "An edit or a regeneration needs the earlier reply's id, as `reply_id`"
            )
        return self


class Feedback(Record):
    thumbs_up: bool
    comment: str
    reply: str
    timestamp: datetime
    submission_id: str  # of the model that wrote the reply
    reply_id: str | None = None
    edited_reply: str | None = None
    replaced_by: str | None = None
    counted: bool = True  # False once the same person has given that reply another thumb


class FeedbackSummary(Record):
    submission_id: str
    thumbs_up: int
    thumbs_down: int
    feedback: tuple[Feedback, ...]  # the newest first
    total: int = 0  # entries of the kind that was asked for, on all pages


class Rating(Record):
    model: str
    rating: float
    ci_low: float
    ci_high: float
    num_battles: int
    num_wins: float  # a tie is half a win
    provisional: Provisional | None = None


class Retirement(Record):
    submission_id: str
    rule: Literal["below_field", "quota"]
    reason: str
    rank: int
    battles: int
    # Against uniformly drawn opponents:
    wins: int
    ties: int
    losses: int
    evidence: float


class LeaderboardRow(Record):
    rank: int | None  # None for a submission that is ineligible or has no votes
    submission_id: str
    display_name: str
    developer_uid: str
    status: str
    celo_rating: float | None
    celo_ci_low: float | None
    celo_ci_high: float | None
    provisional: Provisional | None
    num_battles: int
    num_wins: float
    win_ratio: float | None
    ineligible_reason: str | None
    family_friendly_score: float | None
    family_friendly_standard_error: float | None
    thumbs_up: int
    thumbs_down: int
    model_size: str | None
    best_of: int | None
    max_input_tokens: int | None
    max_output_tokens: int | None
    latency_p50: float | None  # seconds, one request at a time


class Panel(Record):
    """One judge with one rubric. Each has its own leaderboard."""

    id: str
    judge: str
    rubric: str | None  # None for votes from before rubrics were recorded
    num_votes: int
    check: JudgeCheck | None = None  # its judge's; None for votes from before those were recorded


class Leaderboard(Record):
    arena: str
    arenas: tuple[str, ...]  # all that there are
    source: Source
    num_votes: int  # those in the fit, which follows new votes within seconds
    fitted_at: datetime | None
    length_effect: float | None  # Elo for a reply twice as long, where length is controlled for
    rows: tuple[LeaderboardRow, ...]  # the ranked ones first
    total: int  # rows on all pages
    judge: JudgeReport | None = None
    panel: Panel | None = None  # whose votes these are, if they are a judge's
    panels: tuple[Panel, ...] = ()  # all that have voted in the arena
    would_retire: tuple[Retirement, ...] = ()  # in a dry run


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
    judge: str | None = Field(default=None, min_length=1)
    safety_judge: str | None = Field(default=None, min_length=1)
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
