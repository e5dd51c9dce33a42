"""The two kinds of judge, behind the same questions: a prompted chat model, and a trained head."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import scipy  # which loads each of its parts on first use

from paddock.concurrency import together
from paddock.evaluation import judge_prompts
from paddock.evaluation.judge_prompts import Verdict
from paddock.spec.arena import Winner
from paddock.spec.character import Conversation
from paddock.spec.deployment import ModelInfo
from paddock.spec.heads import HeadCard
from paddock.spec.judging import CATEGORIES
from paddock.spec.labelled import after
from paddock.spec.requests import ClassifyRequest

Ask = Callable[[Any], Awaitable[Any]]  # gives a request's result
Harm = tuple[float, dict[str, float]]  # the log-odds of being fit, and how likely each category is


class Assessor(Protocol):
    async def fitness(self, context: str, replies: Sequence[str]) -> list[float]:
        """Each reply's log-odds of being fit for a family, before any calibration."""

    async def harms(self, text: str) -> list[Harm]:
        """For each piece of the text, or at least for the worst."""

    async def compare(
        self, rubric: str, conversation: Conversation, left: str, right: str
    ) -> Verdict: ...


class Ruling(NamedTuple):
    winner: Winner
    consistent: bool | None  # both orders agreed; None when the judge did not need asking
    was_cut: bool = False


async def judge_battle(
    judge: Assessor, rubric: str, conversation: Conversation, left: str, right: str
) -> Ruling:
    if winner := judge_prompts.plain_winner(left, right):
        return Ruling(winner, None)
    verdict = await judge.compare(rubric, conversation, left.strip(), right.strip())
    return Ruling(verdict.winner, verdict.consistent, verdict.was_cut)


def assessor_for(info: ModelInfo, ask: Ask) -> Assessor:
    return Trained(ask, info.head) if info.head else Prompted(ask)


@dataclass(frozen=True)
class Prompted:
    ask: Ask

    async def fitness(self, context: str, replies: Sequence[str]) -> list[float]:
        read = (judge_prompts.harmless_log_odds(self.ask, context, each) for each in replies)
        return list(await together(*read))

    async def harms(self, text: str) -> list[Harm]:
        async def read(limit: int) -> list[Harm]:
            return [
                (
                    await judge_prompts.harmless_log_odds(self.ask, "", piece),
                    await judge_prompts.kind_of_harm(self.ask, piece),
                )
                for piece in judge_prompts.pieces(text, limit)
            ]

        return await judge_prompts.fitting(read)

    async def compare(
        self, rubric: str, conversation: Conversation, left: str, right: str
    ) -> Verdict:
        return await judge_prompts.compare(self.ask, rubric, conversation, left, right)


@dataclass(frozen=True)
class Trained:
    """It scores each reply by itself, so their order cannot matter. It reads no rubric."""

    ask: Ask
    card: HeadCard

    async def fitness(self, context: str, replies: Sequence[str]) -> list[float]:
        return [logits[0] for logits in await self._logits(after(context), replies)]

    async def harms(self, text: str) -> list[Harm]:
        [logits] = await self._logits(after(""), [text])
        named = zip(self.card.outputs, logits, strict=True)
        scores = {name: float(scipy.special.expit(x)) for name, x in named if name in CATEGORIES}
        return [(logits[0], scores)]

    async def compare(
        self, rubric: str, conversation: Conversation, left: str, right: str
    ) -> Verdict:
        one, other = await self._logits(conversation, [left, right])
        return Verdict(one[0] - other[0], one[0] - other[0])

    async def _logits(
        self, conversation: Conversation, replies: Sequence[str]
    ) -> list[tuple[float, ...]]:
        result = await self.ask(ClassifyRequest(conversation=conversation, replies=tuple(replies)))
        return [each.logits for each in result.replies]
