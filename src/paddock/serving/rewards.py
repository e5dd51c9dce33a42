"""Scores the candidates of one turn, with a reward model or without."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from paddock.backends.protocol import Backend
from paddock.serving.default_score import DefaultScore
from paddock.spec.character import Conversation, Formatter
from paddock.spec.events import Delta
from paddock.spec.rewards import ClassifyRequest


@dataclass
class Draft:
    """A candidate as it is written."""

    written: str = ""
    finished: bool = False  # it ended by itself or at a stopping word, not at the token limit
    logprobs: list[float] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.written.strip()

    def extend(self, delta: Delta) -> None:
        self.written += delta.text
        self.finished = delta.finish_reason == "stop"
        self.logprobs += [token.logprob for token in delta.logprobs if token.logprob is not None]


@dataclass(frozen=True)
class Reward:
    value: float
    read: str | None = None  # the reward model's input


def default_rewards(conversation: Conversation, drafts: Sequence[Draft]) -> list[Reward]:
    score = DefaultScore(conversation)
    return [Reward(score(d.text, finished=d.finished, logprobs=d.logprobs)) for d in drafts]


async def model_rewards(
    model: Backend,
    formatter: Formatter | None,
    conversation: Conversation,
    drafts: Sequence[Draft],
    max_tokens: int,
) -> list[Reward]:
    distinct = tuple(dict.fromkeys(draft.text for draft in drafts))
    result = await model.classify(
        ClassifyRequest(
            conversation=conversation, replies=distinct, formatter=formatter, max_tokens=max_tokens
        )
    )
    by_text = dict(zip(distinct, result.replies, strict=True))
    return [Reward(_value(by_text[d.text].logits), by_text[d.text].text) for d in drafts]


def _value(logits: Sequence[float]) -> float:
    """A lone label's logit, or else the log-odds of the last label."""
    *others, last = logits
    if not others:
        return last
    highest = max(others)
    return last - highest - math.log(math.fsum(math.exp(logit - highest) for logit in others))
