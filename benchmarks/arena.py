"""Times a refit of many votes, and votes cast while it runs. See docs/explanations/ratings.md."""

import argparse
import asyncio
import time
from collections.abc import Awaitable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sqlalchemy import insert
from sqlalchemy.orm import Session

from benchmarks.commands import say
from paddock.arena.battles import Battles, Match
from paddock.arena.queries import ratings_of
from paddock.arena.refits import Refits
from paddock.arena.voters import Pseudonyms
from paddock.db.database import Database
from paddock.db.opening import open_database
from paddock.db.tables import BattleRow, SubmissionRow, VoteRow
from paddock.fleet.fleet import Fleet
from paddock.spec.arena import ArenaOptions, Vote
from paddock.spec.character import Conversation
from paddock.spec.keys import OPERATOR

CHUNK = 50_000
QUIET_VOTES = 100
PAUSE_SECONDS = 0.01  # between one voter's votes
# Every refit decides who would retire, but the field stays whole from one run to the next.
OPTIONS = ArenaOptions(votes_per_minute=1_000_000, retirement="dry-run")


def fill(session: Session, truth: np.ndarray, votes: int) -> None:
    rng, size = np.random.default_rng(0), len(truth)
    model = {"slug": "m", "created": 0, "owner": "admin", "internal": True, "spec": {}}
    model |= {"arena": "default", "status": "deployed", "history": []}
    session.execute(
        insert(SubmissionRow), [model | {"id": f"m{n}", "number": n} for n in range(size)]
    )
    for start in range(0, votes, CHUNK):
        left = rng.integers(size, size=min(CHUNK, votes - start))
        right = (left + rng.integers(1, size, len(left))) % size
        won = rng.random(len(left)) < 1 / (1 + 10 ** ((truth[right] - truth[left]) / 400))
        battles, cast = [], []
        for number, (a, b, left_won) in enumerate(zip(left, right, won, strict=True), start):
            id, sides = (
                f"{number:09}",
                {"arena": "default", "left_id": f"m{a}", "right_id": f"m{b}"},
            )
            battles.append(sides | {"id": id, "conversation": {}, "replies": []})
            vote = {"source": "people", "voter": "", "created": 0, "length_gap": 0}
            cast.append(sides | vote | {"battle_id": id, "winner": "left" if left_won else "right"})
        session.connection().execute(insert(BattleRow), battles)
        session.connection().execute(insert(VoteRow), cast)


async def time_vote(db: Database, battles: Battles) -> float:
    battle = Match("m0", "m1").to_row("default", Conversation(), ["a", "b"])
    battle.owner = OPERATOR.user
    await db.write(lambda session: session.add(battle))
    await asyncio.sleep(PAUSE_SECONDS)
    return await timed(battles.vote(battle.id, Vote(winner="tie"), OPERATOR))


async def timed(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


def spread(seconds: list[float], scale: float = 1) -> str:
    return f"median {np.median(seconds) * scale:.2f}, longest {max(seconds) * scale:.2f}"


async def run(home: Path, models: int, votes: int, runs: int) -> None:
    truth = np.random.default_rng(1).normal(0, 150, models)
    async with open_database(None, home) as (db, _):
        say(f"Storing {votes:,} votes over {models:,} models")
        await db.write(lambda session: fill(session, truth, votes))
        refits = Refits(db, Fleet(), OPTIONS, on_retire=lambda: None)
        battles = Battles(db, Fleet(), Pseudonyms(db), OPTIONS, on_vote=lambda: None)
        print(f"First fit, with every vote read from SQLite: {await timed(refits.refresh()):.2f} s")
        quiet = [await time_vote(db, battles) for _ in range(QUIET_VOTES)]
        refit_seconds, during = [], []
        for _ in range(runs):
            await time_vote(db, battles)
            refitting = asyncio.create_task(timed(refits.refresh()))
            while not refitting.done():
                during.append(await time_vote(db, battles))
            refit_seconds.append(await refitting)
        ratings = await db.read(lambda session: ratings_of(session, "default", "people"))
    errors = [ratings[f"m{index}"].rating - elo for index, elo in enumerate(truth)]
    print(f"Refit, in seconds: {spread(refit_seconds)}")
    print(f"A vote with no refit running, in ms: {spread(quiet, 1000)}")
    print(f"A vote during a refit, in ms: {spread(during, 1000)} ({len(during)} votes)")
    print(f"The ratings' standard deviation from the truth: {np.std(errors):.1f} Elo")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.arena", description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--votes", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with TemporaryDirectory() as home:
        asyncio.run(run(Path(home), options.models, options.votes, options.runs))


if __name__ == "__main__":
    main()
