"""Compares models on a platform of its own, which needs no server and disturbs none."""

import itertools
import random
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from paddock.artifacts.home import Home
from paddock.character.cards import CharacterCard
from paddock.character.conversation_files import ConversationRow
from paddock.compare.errands import Errands
from paddock.compare.examination import Examination, Examiner
from paddock.compare.gate import Gate, Terms, breakage
from paddock.compare.lineup import Judging, Lineup, Narrator
from paddock.compare.tournament import Tournament
from paddock.compare.verdict import Comparison, conclude
from paddock.errors import PaddockError, UnavailableError
from paddock.evaluation.judge_prompts import read_rubric
from paddock.evaluation.judges import Judge
from paddock.fleet.deployment import Deployment
from paddock.server.platform import Platform
from paddock.settings import Settings
from paddock.spec.character import Conversation
from paddock.spec.submission import Submission


@dataclass(frozen=True)
class Plan:
    models: Mapping[str, Submission]  # by the names to show
    examples: Sequence[ConversationRow]
    gate: Terms | None = None  # with it, the last model is the baseline
    limit: int | None = None
    deadline: float = float("inf")  # by `time.monotonic`
    wants_judge: bool = True


def own_settings(settings: Settings) -> Settings:
    """A server's database and store are left alone, even where a variable names them."""
    own = {"home": Home(settings.home).comparisons, "database_url": None, "artifact_url": None}
    # Each of these would have the models do other work while they are timed.
    quiet = {"evaluate": False, "min_family_friendly": None, "stress_requests": 0}
    return settings.model_copy(update={**own, **quiet, "runtime": "local"})


def with_character(
    card: CharacterCard, conversations: Sequence[Conversation], *, openings_only: bool
) -> list[Conversation]:
    """`openings_only` keeps the user's first message, for chats that were with someone else."""
    played = []
    for each in conversations:
        history = each.chat_history
        if openings_only:
            history = (next(filter(each.is_user, history)),)
        played.append(card.play(Conversation(user_name=each.user_name, chat_history=history)))
    return list(dict.fromkeys(played))


async def compare(platform: Platform, plan: Plan, narrator: Narrator) -> Comparison:
    lineup, models = Lineup(platform, narrator), list(plan.models.values())
    await lineup.shelve_pending()
    try:
        with closing(Errands(platform.settings.home / "results.db", platform.fleet)) as errands:
            comparison = await _compare(lineup, plan, errands)
    except PaddockError as error:
        if not isinstance(error, UnavailableError):  # after an outage, it resumes
            await lineup.dismiss(models)
        raise
    await lineup.dismiss(models)
    return comparison


async def _compare(lineup: Lineup, plan: Plan, errands: Errands) -> Comparison:
    narrator, rubric = lineup.narrator, read_rubric(lineup.platform.settings.rubric_file)
    judging = Judging(problem="--no-judge was given.")
    if plan.wants_judge:
        judging = await lineup.judging(("battles", "safety") if plan.gate else ("battles",))
    entrants = [await lineup.enter(name, model) for name, model in plan.models.items()]
    models = [each.deployment for each in entrants]

    # A sorted file would otherwise give a cut comparison one kind of conversation alone.
    examples = random.Random(0).sample(plan.examples, len(plan.examples))[: plan.limit]
    examiner = Examiner(errands, narrator.progress)
    examinations = await examiner.examine(models, examples)
    if judging.safety:
        examinations = await _with_safety(examiner, models, examinations, judging.safety)

    judge = judging.battles.deployment if judging.battles else None
    conversations = [each.conversation for each in examples]
    tournament = Tournament(models, judge, rubric, conversations, errands, narrator.advance)
    if plan.gate is None:
        pairs = list(itertools.combinations(range(len(models)), 2))
        play = await tournament.play(pairs, lambda *_: True, plan.deadline)
        return conclude(entrants, examinations, judging, play, None)
    gate = Gate(list(plan.models), examinations, plan.gate, has_judge=judge is not None)
    play = await tournament.play(gate.pairs, gate.is_open, plan.deadline)
    return conclude(entrants, examinations, judging, play, gate.result(play))


async def _with_safety(
    examiner: Examiner, models: Sequence[Deployment], found: Sequence[Examination], judge: Judge
) -> list[Examination]:
    """No time is spent on a broken candidate, nor on the baseline if every one is broken."""
    sound = [index for index, each in enumerate(found) if not breakage(each, found[-1])]
    if len(sound) == 1:
        return list(found)
    scores = await examiner.safety([models[index] for index in sound], judge)
    by_index = dict(zip(sound, scores, strict=True))
    return [replace(each, safety=by_index.get(index, ())) for index, each in enumerate(found)]
