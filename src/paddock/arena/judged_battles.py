"""Battles without a crowd: a submission plays its arena, and the judge votes."""

import secrets
from collections import Counter
from functools import partial
from pathlib import Path

from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from paddock.arena.battles import Match
from paddock.arena.panels import convene
from paddock.arena.queries import (
    add_vote,
    awaiting_second_opinion,
    deployed_in,
    ratings_of,
    vote_on,
)
from paddock.arena.refits import Refits
from paddock.concurrency import together
from paddock.db.database import Database
from paddock.db.submissions import find
from paddock.db.tables import BattleRow, SubmissionRow
from paddock.errors import ConflictError
from paddock.evaluation.assessors import judge_battle
from paddock.evaluation.builtin import battle_conversations
from paddock.evaluation.judge_prompts import DEFAULT_RUBRIC, read_rubric
from paddock.evaluation.judges import NO_BATTLE_JUDGE, Judges
from paddock.evaluation.safety import answer_in_background
from paddock.fleet.fleet import Fleet
from paddock.spec.arena import EvaluationOrder
from paddock.spec.character import Conversation
from paddock.work.background import Task, TaskKind

BATCH = 4  # battles between saves
TRAINED_RUBRIC = "A good reply is like those that the judge was trained to prefer."
SECOND_OPINIONS = 100  # people's battles that one evaluation also puts to the judge


class _Cursor(BaseModel):
    # Short evaluations would otherwise all play the first few conversations.
    first: int = Field(default_factory=lambda: secrets.randbits(31))
    played: int = 0
    cuts: Counter[str] = Counter()


class JudgedBattles:
    def __init__(
        self, db: Database, fleet: Fleet, judges: Judges, refits: Refits, rubric_file: Path | None
    ) -> None:
        self.task = TaskKind("battles", self._run, accept=self._accept)
        self._db = db
        self._fleet = fleet
        self._judges = judges
        self._refits = refits
        self._standard_rubric = partial(read_rubric, rubric_file)
        self._standard_rubric()  # a bad one should stop the start, and not an evaluation

    def _accept(
        self, session: Session, row: SubmissionRow, order: EvaluationOrder
    ) -> EvaluationOrder:
        self._field(session, row.id, order)
        if "battles" not in self._judges.names:
            raise ConflictError(NO_BATTLE_JUDGE)
        rubric, used = order.rubric or self._standard_rubric(), order.conversations[: order.battles]
        return order.model_copy(update={"rubric": rubric, "conversations": used})

    async def _run(self, task: Task) -> None:
        order, db, done = task.order, self._db, task.resume(_Cursor)
        judge = (await self._judges.open("battles", task)).trusted()
        conversations = order.conversations or battle_conversations()
        rubric, name = order.rubric or DEFAULT_RUBRIC, judge.check.judge
        is_standard = rubric == self._standard_rubric()
        if judge.deployment.status.info.head:
            rubric, is_standard = TRAINED_RUBRIC, True
            await task.log(f"{name} is a trained reward, so it reads no rubric.")
        source = await db.write(
            convene, judge.deployment.name, judge.check, rubric, is_standard=is_standard
        )

        async def judge_all(battles: list[BattleRow]) -> None:
            ask = partial(judge_battle, judge.in_background, rubric)
            rulings = await together(
                *(ask(Conversation(**b.conversation), *b.replies) for b in battles)
            )
            done.cuts["by judge"] += sum(each.was_cut for each in rulings)

            def record(session: Session) -> None:
                for battle, ruling in zip(battles, rulings, strict=True):
                    if vote_on(session, battle.id, source) is None:
                        add_vote(session, battle, source, name, ruling.winner, ruling.consistent)

            await task.save(done, record)
            self._refits.wake()

        while done.played < order.battles:
            await task.progress(done.played, order.battles)
            arena, models = await db.read(self._field, task.id, order)
            ratings = await db.read(ratings_of, arena, source, models)
            battles = []
            for number in range(done.played, min(done.played + BATCH, order.battles)):
                match = Match.draw(models, ratings, subject=task.id)
                match = match._replace(tested=None) if order.opponents else match
                conversation = conversations[(done.first + number) % len(conversations)]
                seed = secrets.randbits(63)  # one for both, so that luck differs little
                sides = map(self._fleet.resolve, (match.left, match.right))
                replies = [await answer_in_background(each, conversation, seed) for each in sides]
                battles.append(match.to_row(arena, conversation, [r.model_output for r in replies]))
                done.cuts["inputs"] += any(each.dropped.is_any for each in replies)
                done.cuts["replies"] += any(each.finish_reason == "length" for each in replies)
            done.played += len(battles)
            await judge_all(battles)

        voted = await db.read(awaiting_second_opinion, task.id, source, SECOND_OPINIONS)
        for start in range(0, len(voted), BATCH):
            await task.progress(start, len(voted), "second opinions")
            await judge_all(await db.read(_battles, voted[start : start + BATCH]))
        await self._refits.refresh()
        await task.log(
            f"The judge voted on {done.played} new battles, and on {len(voted)} of people's."
        )
        if (cuts := done.cuts).total():
            await task.log(
                f"The recipes cut an input in {cuts['inputs']} battles and a reply in "
                f"{cuts['replies']}. The judge's context was too short for {cuts['by judge']}.",
                level="WARNING",
            )

    def _field(self, session: Session, id: str, order: EvaluationOrder) -> tuple[str, list[str]]:
        """The submission's arena, and itself with those that it can play."""
        if (arena := find(session, id).arena) is None:
            raise ConflictError(f"{id} is in no arena. Resubmit it with one.")
        others = list(filter(self._fleet.members, deployed_in(session, arena)))
        others = [each for each in others if each != id and each in (order.opponents or others)]
        if not others:
            among = " among those named" * bool(order.opponents)
            raise ConflictError(
                f"{id} has no deployed opponent in the arena {arena!r}{among}. "
                "Add one with `paddock submit`."
            )
        return arena, [id, *others]


def _battles(session: Session, ids: list[str]) -> list[BattleRow]:
    rows = (session.get_one(BattleRow, id) for id in ids)
    return [row for row in rows if any(row.replies)]  # `paddock forget` leaves no text
