"""Pairs of models, on the same conversations and seeds, with one model loaded at a time.

It goes in rounds that grow, so that the pace is known early, a time limit leaves whole rounds to
count, and little is played after the answer is clear.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddock.character.best_of import reply_of
from paddock.compare.errands import Errand, Errands, Pace
from paddock.evaluation.judge_checks import CHECKS_VERSION
from paddock.evaluation.judge_prompts import plain_winner
from paddock.evaluation.judges import assessor_of
from paddock.fleet.deployment import Deployment
from paddock.spec.arena import Winner
from paddock.spec.character import Conversation, Recipe
from paddock.submissions import sanity

FIRST_ROUND = 4  # conversations
REPLY_TOKENS = 1024  # unless a model file or a flag gives a limit

# Conversations done, conversations in all, the model at work, and the seconds left once known.
Report = Callable[[int, int, str, float | None], None]
Pair = tuple[int, int]  # indices of the models


class Reply(NamedTuple):
    text: str
    defect: sanity.Defect | None
    input_was_cut: bool
    was_cut: bool
    tokens: int
    seconds: float


class Ruling(NamedTuple):
    winner: Winner | None  # None: it takes a judge, and there is none
    log_odds: float | None = None  # that the left reply is better; None if no judge was asked
    consistent: bool | None = None
    was_cut: bool = False  # the judge's context did not hold all of the text


@dataclass
class Play:
    """What has been played. Every list follows the conversations, for as many as it took part."""

    conversations: Sequence[Conversation]
    done: int = 0
    replies: dict[int, list[Reply]] = field(default_factory=dict)
    rulings: dict[Pair, list[Ruling]] = field(default_factory=dict)


class Tournament:
    def __init__(
        self,
        models: Sequence[Deployment],
        judge: Deployment | None,
        rubric: str,
        conversations: Sequence[Conversation],
        errands: Errands,
        report: Report,
    ) -> None:
        self._models = models
        self._judge = judge
        self._rubric = rubric
        self._errands = errands
        self._report = report
        self._play = Play(conversations)
        self._paces = {each.name: Pace() for each in filter(None, (*models, judge))}
        self._shares: dict[str, int] = {}  # each one's errands for a conversation
        self._deadline = float("inf")

    async def play(
        self, pairs: Sequence[Pair], is_open: Callable[[Play, Pair], bool], deadline: float
    ) -> Play:
        """Every pair plays the first round, whatever the time, and goes on while it `is_open`.

        `deadline` is by `time.monotonic`.
        """
        play, total = self._play, len(self._play.conversations)
        self._deadline = deadline
        self._plan(pairs)
        await self._round(pairs, min(FIRST_ROUND, total))
        try:
            async with asyncio.timeout(min(deadline - time.monotonic(), 1e9)):
                while pairs := [pair for pair in pairs if is_open(play, pair)]:
                    self._plan(pairs)
                    stops = range(min(next_stop(play.done), total), play.done, -1)
                    if not (stop := next(filter(self._has_time_for, stops), None)):
                        break
                    await self._round(pairs, stop)
        except TimeoutError:
            pass  # what the cut round did is on disk
        return play

    async def _round(self, pairs: Sequence[Pair], stop: int) -> None:
        play, numbers, replies = self._play, range(self._play.done, stop), {}
        for index in _players(pairs):
            model = self._models[index]
            answers = await self._run(model, [self._answer(model, each) for each in numbers])
            replies[index] = dict(zip(numbers, map(Reply._make, answers), strict=True))
        games = {
            (a, b): [(n, replies[a][n].text, replies[b][n].text) for n in numbers] for a, b in pairs
        }
        rulings = await self._rule([game for each in games.values() for game in each])
        for index, own in replies.items():
            play.replies.setdefault(index, []).extend(own.values())
        for pair, each in games.items():
            play.rulings.setdefault(pair, []).extend(rulings[game] for game in each)
        play.done = stop

    async def _rule(
        self, games: Sequence[tuple[int, str, str]]
    ) -> dict[tuple[int, str, str], Ruling]:
        rulings = {game: Ruling(plain_winner(*game[1:])) for game in games}
        if self._judge is not None:
            asked = [game for game, ruling in rulings.items() if ruling.winner is None]
            self._paces[self._judge.name].done += len(games) - len(asked)
            errands = [self._ruling(self._judge, *game) for game in asked]
            said = await self._run(self._judge, errands)
            rulings.update(zip(asked, map(Ruling._make, said), strict=True))
        return rulings

    def _answer(self, model: Deployment, number: int) -> Errand:
        conversation, recipe = self._play.conversations[number], _roomy_recipe(model)

        async def answer() -> Reply:
            began = time.perf_counter()
            own = await reply_of(model, conversation, number, recipe)
            return Reply(
                text=own.model_output,
                defect=sanity.defect_of(own),
                input_was_cut=own.dropped.is_any,
                was_cut=own.finish_reason == "length",
                tokens=own.output_tokens,
                seconds=time.perf_counter() - began,
            )

        asked = (recipe.generation_params.model_dump(), conversation.model_dump(), number)
        return (model.name, sanity.VERSION, Reply._fields, *asked), answer

    def _ruling(self, judge: Deployment, number: int, left: str, right: str) -> Errand:
        conversation = self._play.conversations[number]

        async def rule() -> Ruling:
            verdict = await assessor_of(judge).compare(self._rubric, conversation, left, right)
            return Ruling(verdict.winner, verdict.log_odds, verdict.consistent, verdict.was_cut)

        judged = (self._rubric, conversation.model_dump(), left, right)
        return (judge.name, CHECKS_VERSION, Ruling._fields, *judged), rule

    async def _run(self, model: Deployment, errands: Sequence[Errand]) -> list[Any]:
        def report() -> None:
            total = len(self._play.conversations)
            needed = min(self._seconds_until(total), self._deadline - time.monotonic())
            seconds_left = max(needed, 0) if self._play.done else None
            self._report(self._play.done, total, model.name, seconds_left)

        return await self._errands.run(model, errands, self._paces[model.name], report)

    def _plan(self, pairs: Sequence[Pair]) -> None:
        self._shares = {self._models[index].name: 1 for index in _players(pairs)}
        if self._judge is not None:
            self._shares[self._judge.name] = len(pairs)
        for pace in self._paces.values():
            pace.done = 0

    def _seconds_until(self, conversations: int) -> float:
        more = conversations - self._play.done
        return sum(self._paces[name].seconds_until(more * n) for name, n in self._shares.items())

    def _has_time_for(self, conversations: int) -> bool:
        return time.monotonic() + self._seconds_until(conversations) < self._deadline


def next_stop(done: int) -> int:
    """Each round loads every model again, so late ones are longer."""
    return done + min(done, max(8, done // 4))


def _players(pairs: Sequence[Pair]) -> list[int]:
    return sorted({index for pair in pairs for index in pair})


def _roomy_recipe(model: Deployment) -> Recipe:
    """Character chat's default limits would have the judge compare the openings of replies."""
    given, info = model.submission.generation_params, model.status.info
    room = min(info.max_context, info.kv_capacity_tokens or info.max_context)
    spare = room - given.max_input_tokens if given.max_input_tokens else room // 2
    output = given.max_output_tokens or max(1, min(REPLY_TOKENS, spare))
    limits = {
        "max_output_tokens": output,
        "max_input_tokens": given.max_input_tokens or max(1, room - output),
    }
    params = given.model_copy(update=limits)
    return model.submission.model_copy(update={"generation_params": params})
