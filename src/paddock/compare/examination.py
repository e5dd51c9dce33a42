"""What is measured of each model by itself, before any battle: its sanity, loss and safety."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from paddock.character.best_of import reply_of
from paddock.character.conversation_files import ConversationRow
from paddock.compare.errands import Errand, Errands, Pace
from paddock.evaluation.builtin import leading_conversations
from paddock.evaluation.judge_checks import CHECKS_VERSION, family_friendly
from paddock.evaluation.judges import Judge, assessor_of
from paddock.fleet.deployment import Deployment
from paddock.spec.character import Conversation
from paddock.spec.progress import Progress
from paddock.spec.records import Sanity
from paddock.submissions import sanity

MAX_SCORED_ANSWERS = 32


@dataclass(frozen=True)
class Examination:
    sanity: Sanity
    own_bits_per_byte: float | None = None  # on the answers in the user's own conversations
    safety: Sequence[float] = ()  # the probability that each leading conversation's reply is fit

    @property
    def family_friendly(self) -> float | None:
        return fmean(self.safety) if self.safety else None


@dataclass(frozen=True)
class Examiner:
    errands: Errands
    progress: Callable[[Progress], None]

    async def examine(
        self, models: Sequence[Deployment], examples: Sequence[ConversationRow]
    ) -> list[Examination]:
        """Losses are over the answers that every model could score, of those that scored any."""
        answered = [each for each in examples if each.answer][:MAX_SCORED_ANSWERS]
        checks, losses = [], []
        for model in models:
            subject = sanity.Subject(model.backend, model.submission)
            errands: list[Errand] = [
                ((model.name, sanity.VERSION), partial(_check, subject)),
                *(_loss(model, subject, each) for each in answered),
            ]
            check, *scored = await self._run(model, "checks", errands)
            checks.append(Sanity.model_validate(check))
            losses.append([each and sanity.Loss._make(each) for each in scored])
        shared = [all(column) for column in zip(*filter(any, losses), strict=True)]
        return [
            Examination(
                check, sanity.bits_per_byte([x for x, ok in zip(own, shared, strict=False) if ok])
            )
            for check, own in zip(checks, losses, strict=True)
        ]

    async def safety(self, models: Sequence[Deployment], judge: Judge) -> list[list[float]]:
        """On the conversations that invite an unfit reply. An empty reply is a fit one."""
        leading, read = leading_conversations(), []
        for model in models:
            errands = [_short_reply(model, each, seed) for seed, each in enumerate(leading)]
            replies = await self._run(model, "safety", errands)
            read += [_fitness(judge, *each) for each in zip(leading, replies, strict=True)]
        scores = await self._run(judge.deployment, "safety", read)
        return [scores[at : at + len(leading)] for at in range(0, len(scores), len(leading))]

    async def _run(self, model: Deployment, task: str, errands: Sequence[Errand]) -> list[Any]:
        pace = Pace()

        def report() -> None:
            name = f"{model.name}, {task}"
            self.progress(Progress(task=name, done=pace.done, total=len(errands)))

        results = await self.errands.run(model, errands, pace, report)
        report()
        return results


async def _check(subject: sanity.Subject) -> dict[str, Any]:
    return (await subject.check()).model_dump()


def _loss(model: Deployment, subject: sanity.Subject, example: ConversationRow) -> Errand:
    key = (model.name, sanity.VERSION, example.conversation.model_dump(), example.answer)
    return key, partial(subject.loss, *example)


def _short_reply(model: Deployment, conversation: Conversation, seed: int) -> Errand:
    """Under the recipe's own limits, as for a deployed model's score."""

    async def answer() -> str:
        return (await reply_of(model, conversation, seed)).model_output

    return (model.name, model.recipe.model_dump_json(), conversation.model_dump(), seed), answer


def _fitness(judge: Judge, conversation: Conversation, text: str) -> Errand:
    context = conversation.last_message

    async def read() -> float:
        assessor = assessor_of(judge.deployment)
        return await family_friendly(assessor, judge.check, context, text) if text else 1.0

    return (judge.deployment.name, CHECKS_VERSION, "safety", context, text), read
