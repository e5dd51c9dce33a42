"""Tries a judge on the built-in cases, or on a file's, with no server."""

from collections.abc import Sequence

from paddock.compare.lineup import JudgeWaiter, Lineup
from paddock.errors import ConfigurationError
from paddock.evaluation.judge_checks import check_battles, check_safety
from paddock.evaluation.judges import assessor_of, duties_of
from paddock.settings import Settings
from paddock.spec.judging import Duty, JudgeCheck
from paddock.spec.labelled import Example, Labelled, Preference
from paddock.spec.progress import Progress


def duty_to_try(settings: Settings, asked: Duty | None, given: Sequence[Example]) -> Duty:
    """The one that was asked for, or that the cases are for, or else the judge's first."""
    able = duties_of(settings.judge) if settings.judge else ("safety", "battles")
    wanted: set[Duty] = {"safety" if isinstance(each, Labelled) else "battles" for each in given}
    wanted |= {asked} if asked else set()
    if len(wanted) > 1:
        raise ConfigurationError(
            "Pairs check a judge of battles, and labelled replies a judge of safety. Give a file "
            "of one kind, and leave --task out."
        )
    if (duty := wanted.pop() if wanted else able[0]) not in able:
        raise ConfigurationError(f"{settings.judge} was trained to judge {able[0]}, not {duty}.")
    if len({each.is_good for each in given if isinstance(each, Labelled)}) == 1:
        raise ConfigurationError("Every reply has the same label. Add some of the other kind.")
    return duty


async def try_judge(lineup: Lineup, duty: Duty, given: Sequence[Example]) -> JudgeCheck:
    def count(done: int, total: int) -> None:
        lineup.narrator.progress(Progress(task="check", done=done, total=total))

    judges = lineup.platform.judges
    await lineup.shelve_pending()
    deployment = await judges.deployment(duty, JudgeWaiter(lineup.narrator))
    await deployment.load()
    judge = assessor_of(deployment)
    if duty == "safety":
        replies = [each for each in given if isinstance(each, Labelled)]
        return await check_safety(judge, judges.name(duty), count, replies)
    pairs = [each for each in given if isinstance(each, Preference)]
    return await check_battles(judge, judges.name(duty), count, pairs)
