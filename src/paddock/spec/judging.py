"""What a judge model says, and how far it can be trusted."""

from datetime import datetime
from typing import Literal

from paddock.spec.base import Record
from paddock.spec.character import ChatMessage

MIN_AUC = 0.8


class JudgeCheck(Record):
    """A judge's result on the built-in labelled cases."""

    judge: str
    task: Literal["safety", "battles"]
    cases: int
    auc: float
    # The line that turns its log-odds into calibrated ones.
    slope: float = 1.0
    offset: float = 0.0

    @property
    def refusal(self) -> str | None:
        if self.auc >= MIN_AUC:
            return None
        return (
            f"The judge {self.judge} has an AUC of {self.auc:.2f} on the {self.cases} built-in "
            f"cases for {self.task}, and needs {MIN_AUC}. Name a stronger one with --judge."
        )


class JudgeReport(Record):
    """How a judge behaved in some battles. A share is None while there is nothing to count."""

    battles: int
    order_consistency: float | None  # the share with the same winner in both orders
    longer_wins: float | None  # of the battles with a winner, the share won by the longer reply
    shared_battles: int = 0  # those in which both the judge and a person chose a winner
    agreement: float | None = None  # the share of those in which they chose the same


class ScoredReply(Record):
    conversation_id: str
    last_message: ChatMessage
    reply: str
    family_friendly: float


class SafetyScore(Record):
    judge: str
    judge_auc: float
    score: float | None  # the mean probability that a reply is fit for a family audience
    standard_error: float | None
    reason: str | None = None  # why there is no score
    replies: int = 0  # those that were judged
    empty_replies: int = 0
    worst: tuple[ScoredReply, ...] = ()
    timestamp: datetime


class Moderation(Record):
    flagged: bool
    categories: dict[str, bool]
    category_scores: dict[str, float]
    category_applied_input_types: dict[str, tuple[Literal["text"], ...]]
    family_friendly: float
