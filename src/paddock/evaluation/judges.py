"""The platform's judges: fetched when they are first needed, and checked before being trusted."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

from sqlalchemy.orm import Session

from paddock.backends.protocol import Backend, result_of
from paddock.concurrency import Activity, call_off
from paddock.db.database import Database
from paddock.db.submissions import add_log, find
from paddock.db.tables import Results
from paddock.errors import (
    ConfigurationError,
    JudgeRefusedError,
    PaddockError,
    StageError,
    UnavailableError,
)
from paddock.evaluation.assessors import Assessor, assessor_for
from paddock.evaluation.builtin import SAFETY_JUDGE_FOLDER
from paddock.evaluation.judge_checks import CHECKS_VERSION, check_battles, check_safety
from paddock.fleet.deployment import Deployment, SaltedBackend
from paddock.fleet.fleet import Fleet
from paddock.spec.arena import ArenaOptions
from paddock.spec.heads import head_folder, read_card
from paddock.spec.judging import BUILTIN_JUDGE, Duty, JudgeCheck, Screen
from paddock.spec.progress import Progress
from paddock.spec.requests import Request, Yields
from paddock.submissions.intake import Submissions
from paddock.submissions.lifecycle import Lifecycle
from paddock.submissions.records import Records
from paddock.telemetry import get_logger

WAIT_SECONDS = 300.0  # how long a live request waits for a judge that is being prepared
NO_BATTLE_JUDGE = (
    "No judge of battles has been named. Name a strong chat model, or a trained reward, with "
    "--judge."
)

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 60.0  # so that a judge that fails is not fetched anew for every request

log = get_logger(__name__)


class Waiter(Protocol):
    """Hears how the judge's preparation goes, which can take many minutes."""

    async def log(self, entry: str, /) -> None: ...

    async def report(self, progress: Progress, /) -> None: ...


class _ServerLog:
    async def log(self, entry: str) -> None:
        log.warning(entry)

    async def report(self, progress: Progress) -> None:
        pass


@dataclass(frozen=True)
class Judge:
    deployment: Deployment
    check: JudgeCheck  # it may be a refusal

    def trusted(self) -> Self:
        if self.check.refusal:
            raise JudgeRefusedError(self.check.refusal)
        return self

    @property
    def in_background(self) -> Assessor:
        return _behind_live_requests(self.deployment)

    async def screen(self, context: str, replies: Sequence[str]) -> list[float]:
        """For a reply that has its place in a queue already. It finds nobody's cached text."""
        alone = SaltedBackend(self.deployment.backend, secrets.token_hex(16))
        with self.deployment.in_use():
            odds = await assessor_of(self.deployment, alone).fitness(context, replies)
        return list(map(self.check.probability, odds))


def judge_names(options: ArenaOptions) -> dict[Duty, str]:
    """`--judge` has both duties, unless it is a head, which has only its own."""
    names: dict[Duty, str] = {"safety": BUILTIN_JUDGE}
    if name := options.judge:
        names |= dict.fromkeys(duties_of(name), name)
    if name := options.safety_judge:
        if "safety" not in duties_of(name):
            raise ConfigurationError(f"{name} is a trained reward. Name it with --judge.")
        names["safety"] = name
    return names


def duties_of(name: str) -> tuple[Duty, ...]:
    if (folder := head_folder(_model_of(name))) is None:
        return ("safety", "battles")
    return ("safety",) if read_card(folder).task == "safety" else ("battles",)


class Judges:
    def __init__(
        self,
        options: ArenaOptions,
        db: Database,
        fleet: Fleet,
        submissions: Submissions,
        lifecycle: Lifecycle,
        records: Records,
    ) -> None:
        self.names = judge_names(options)
        self._db = db
        self._fleet = fleet
        self._submissions = submissions
        self._lifecycle = lifecycle
        self._records = records
        self._shared: dict[str, tuple[str, float]] = {}  # by name: its id, and when that was asked
        self._checks: dict[tuple[str, Duty], JudgeCheck] = {}
        self._checking: dict[tuple[str, Duty], asyncio.Task[JudgeCheck]] = {}
        self._progress: dict[tuple[str, Duty], Progress] = {}
        self._live_waiters = Activity()

    def name(self, duty: Duty) -> str:
        if duty not in self.names:
            raise JudgeRefusedError(NO_BATTLE_JUDGE)
        return self.names[duty]

    async def open(self, duty: Duty, waiter: Waiter | None = None) -> Judge:
        """Callers share the preparation and the check, and both go on if they leave."""
        waiter = waiter or _ServerLog()
        deployment = await self.deployment(duty, waiter)
        if (key := (deployment.name, duty)) not in self._checks:
            stored = (await self._db.read(find, deployment.name)).results.judge_checks
            self._checks[key] = stored.get(_key(duty)) or await self._wait(deployment, duty, waiter)
        return Judge(deployment, self._checks[key])

    async def for_live_request(self) -> Judge:
        """The safety judge, if it can be had soon and trusted."""
        try:
            with self._live_waiters.hold():
                return (await asyncio.wait_for(self.open("safety"), WAIT_SECONDS)).trusted()
        except TimeoutError:
            raise UnavailableError(
                "The judge is still being fetched and checked. Try again in a few minutes."
            ) from None
        except StageError as error:
            raise UnavailableError(f"There is no judge: {error.message}") from error

    async def open_screen(self) -> Screen:
        return (await self.for_live_request()).screen

    async def deployment(self, duty: Duty, waiter: Waiter) -> Deployment:
        """It is unchecked."""
        id = await self.submit(duty)
        return self._fleet.get(id) or await self._fetch(self.name(duty), id, waiter)

    async def submit(self, duty: Duty) -> str:
        """Its id. If the name is an admin's deployed model, a remote one too, that one judges."""
        name = self.name(duty)
        with suppress(PaddockError):
            if (own := self._fleet.get(self._fleet.identify(name))) and own.listing.internal:
                return own.name
        id, asked = self._shared.get(name, ("", 0.0))
        if not id or (time.monotonic() > asked + _RETRY_SECONDS and self._fleet.get(id) is None):
            id = await self._submissions.shared(_model_of(name), "judge")
            self._shared[name] = id, time.monotonic()
        return id

    async def close(self) -> None:
        await call_off(*self._checking.values())

    async def _wait(self, deployment: Deployment, duty: Duty, waiter: Waiter) -> JudgeCheck:
        key = deployment.name, duty
        if (checking := self._checking.get(key)) is None or checking.done():
            checking = self._checking[key] = asyncio.create_task(self._check(deployment, duty))
            checking.add_done_callback(lambda done: done.cancelled() or done.exception())
        await waiter.log(f"Checking the judge, {self.name(duty)}, for {duty}.")
        shown = None
        while not (await asyncio.wait([checking], timeout=_POLL_SECONDS))[0]:
            if (progress := self._progress.get(key)) and progress != shown:
                await waiter.report(shown := progress)
        return checking.result()

    async def _fetch(self, name: str, id: str, waiter: Waiter) -> Deployment:
        await waiter.log(f"Fetching the judge, {name}, as {id}. --judge names another.")
        shown = None
        async for record in self._records.follow(id):
            for stage in record.stages:
                if stage.status == "running" and stage.progress and stage.progress != shown:
                    shown = stage.progress
                    await waiter.report(shown.model_copy(update={"task": f"judge, {shown.task}"}))
        return await self._lifecycle.deployment(id)

    async def _check(self, deployment: Deployment, duty: Duty) -> JudgeCheck:
        def count(done: int, total: int) -> None:
            progress = Progress(task="judge, check", done=done, total=total)
            self._progress[deployment.name, duty] = progress

        def store(session: Session) -> None:
            row = find(session, deployment.name)
            checks = row.results.judge_checks | {_key(duty): check}
            row.results = row.results.updated(Results(judge_checks=checks))
            entry = check.refusal or f"As a judge it has {check.summary}."
            add_log(session, row.id, entry, "WARNING" if check.refusal else "INFO")

        run = check_safety if duty == "safety" else check_battles
        # Or the check would give way to the very requests that wait for it.
        judge = _behind_live_requests(deployment, unless=self._live_waiters.busy.is_set)
        check = await run(judge, self.name(duty), count)
        await self._db.write(store)
        return check


def assessor_of(judge: Deployment, backend: Backend | None = None) -> Assessor:
    """It asks at once: through `backend`, or else with no place in the judge's queue."""
    return assessor_for(judge.status.info, partial(result_of, backend or judge.backend))


def _behind_live_requests(
    deployment: Deployment, unless: Callable[[], bool] = lambda: False
) -> Assessor:
    async def ask(request: Request[Yields]) -> Yields:
        async with nullcontext() if unless() else deployment.background():
            return await result_of(deployment.backend, request)

    return assessor_for(deployment.status.info, ask)


def _model_of(name: str) -> str:
    return str(SAFETY_JUDGE_FOLDER) if name == BUILTIN_JUDGE else name


def _key(duty: Duty) -> str:
    return f"{duty}_{CHECKS_VERSION}"
