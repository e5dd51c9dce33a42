"""Gets the judge and the models ready, or finds them as an earlier comparison left them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.checkpoints.hub import Snapshot
from paddock.db.submissions import set_status
from paddock.db.tables import SubmissionRow
from paddock.errors import DownloadError, PaddockError
from paddock.evaluation.judges import Judge
from paddock.fleet.deployment import Deployment
from paddock.server.platform import Platform
from paddock.spec.judging import Duty, JudgeCheck
from paddock.spec.model_folders import is_hub_id
from paddock.spec.progress import Progress
from paddock.spec.records import SubmissionRecord
from paddock.spec.submission import Submission


class Narrator(Protocol):
    def watch(self, record: SubmissionRecord) -> None: ...

    def say(self, text: str) -> None: ...

    def progress(self, progress: Progress) -> None: ...

    def advance(self, done: int, total: int, model: str, seconds_left: float | None) -> None: ...


@dataclass(frozen=True)
class Entrant:
    name: str  # to show
    deployment: Deployment
    record: SubmissionRecord


@dataclass(frozen=True)
class Judging:
    """The judge, for each duty that it can be trusted with."""

    battles: Judge | None = None
    safety: Judge | None = None
    checks: Sequence[JudgeCheck] = ()
    problem: str | None = None


@dataclass(frozen=True)
class Lineup:
    platform: Platform
    narrator: Narrator

    async def shelve_pending(self) -> None:
        """What an interrupted comparison left waits until one names it again."""

        def shelve(session: Session) -> None:
            for row in session.scalars(select(SubmissionRow).filter_by(status="pending")):
                set_status(session, row, "inactive", "Its comparison was stopped.")

        await self.platform.db.write(shelve)

    async def judging(self, duties: Sequence[Duty]) -> Judging:
        """Each duty has its own judge, and goes without if that cannot be had or trusted."""
        trusted, checks, problems = {}, [], []
        for duty in duties:
            try:
                checks.append((judge := await self._judge(duty)).check)
                trusted[duty] = judge.trusted()
            except PaddockError as error:
                problems.append(error.message)
                self.narrator.say(f"Going on with no judge of {duty}. {error.message}")
        problem = problems[0] if problems else None
        return Judging(trusted.get("battles"), trusted.get("safety"), checks, problem)

    async def _judge(self, duty: Duty) -> Judge:
        platform, judges = self.platform, self.platform.judges
        if platform.fleet.get(id := await judges.submit(duty)) is None:
            self.narrator.say(f"The judge of {duty} is {judges.name(duty)}.")
            await self._follow(id)
        deployment = await platform.lifecycle.deployment(id)  # raises if it failed
        try:
            return await judges.open(duty, JudgeWaiter(self.narrator))
        finally:
            await deployment.unload()

    async def enter(self, name: str, model: Submission) -> Entrant:
        """A broken checkpoint often quantizes badly, and should lose rather than stop the rest."""
        platform, unquantized = self.platform, model.model_copy(update={"quantization": "bf16"})
        is_open = not (model.quantization or model.remote or platform.settings.quantization)
        if is_open and await self._known(unquantized):
            model, is_open = unquantized, False
        record = await self._deploy(model)
        if is_open and ("quantize", "failed") in ((s.name, s.status) for s in record.stages):
            self.narrator.say(f"Trying {model.model_repo} again, as bf16.")
            record = await self._deploy(unquantized)
        deployment = await platform.lifecycle.deployment(record.submission_id)
        for each in (deployment, deployment.reward):
            if each and not each.adapter:  # the next model may well have the same base
                await each.unload()
        return Entrant(name, deployment, record)

    async def dismiss(self, models: Sequence[Submission]) -> None:
        """A server may put other weights behind the same name, so its replies are not used again.

        That also erases its key.
        """
        for model in models:
            if model.remote and (row := await self.platform.submissions.find_same(model)):
                await self.platform.lifecycle.teardown(row.id)

    async def _deploy(self, model: Submission) -> SubmissionRecord:
        if (known := await self._known(model)) is None:
            return await self._follow(await self.platform.submissions.submit(model))
        if known.status == "deployed":
            return await self.platform.records.get(known.id)
        await self.platform.lifecycle.redeploy(known.id)
        return await self._follow(known.id)

    async def _known(self, model: Submission) -> SubmissionRow | None:
        """Not one whose branch on the Hub has moved since."""
        row = await self.platform.submissions.find_same(model)
        if row is None or row.prepared is None or not is_hub_id(model.model_repo):
            return row
        commit = await asyncio.to_thread(latest_commit, model)
        return row if commit in (None, row.prepared.revision) else None

    async def _follow(self, id: str) -> SubmissionRecord:
        async for record in self.platform.records.follow(id):
            self.narrator.watch(record)
        return record


def latest_commit(model: Submission) -> str | None:
    """None if the Hub does not say."""
    token = model.hf_auth_token.get_secret_value() if model.hf_auth_token else None
    try:
        return Snapshot(model.model_repo, model.revision or "main", token).commit
    except DownloadError:
        return None


@dataclass(frozen=True)
class JudgeWaiter:
    narrator: Narrator

    async def log(self, entry: str) -> None:
        self.narrator.say(entry)

    async def report(self, progress: Progress) -> None:
        self.narrator.progress(progress)
