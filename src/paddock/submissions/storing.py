"""The download, quantize and upload stages: one job, followed from the front."""

import asyncio
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sqlalchemy import delete
from sqlalchemy.orm import Session

from paddock.artifacts.home import Home
from paddock.concurrency import call_off
from paddock.db.database import Database
from paddock.db.submissions import HUB_TOKEN, add_log, find, secret, stages_of
from paddock.db.tables import SecretRow, StoredRow, SubmissionRow
from paddock.errors import ConfigurationError, PaddockError, StoreUnavailableError
from paddock.fleet.memory import Loan, MemoryBudget
from paddock.quantize.orders import PREPARE, PreparedModel, PrepareOrder, build_options
from paddock.runtimes.protocol import Runtime
from paddock.settings import Settings
from paddock.spec.deployment import Resources
from paddock.spec.model_folders import files_to_serve
from paddock.spec.progress import JobEvent, Progress
from paddock.spec.quantization import keys_needed
from paddock.submissions.store_keeper import StoreKeeper
from paddock.submissions.uploads import new_upload_key
from paddock.telemetry import get_logger
from paddock.work.stage_log import StageLog

STORING_STAGES = ("download", "quantize", "upload")

log = get_logger(__name__)


@dataclass(frozen=True)
class Storer:
    settings: Settings
    db: Database
    home: Home
    keeper: StoreKeeper
    runtime: Runtime
    memory: MemoryBudget

    async def store(self, stages: StageLog) -> None:
        """The download stage has begun. On return the submission's artifact is in the store."""
        order, resources = await self.db.read(self._order, stages.id)
        is_own_folder = order.upload is None and Path(order.model).is_absolute()
        if is_own_folder and not self.runtime.on_this_machine:
            order = order.model_copy(update={"upload": await self._send(stages, order.model)})
        try:
            # Only the job can tell how much memory it needs. If that is not free, it starts again.
            with self.memory.lend(f"Quantizing {order.model}") as loan:
                while isinstance(
                    prepared := await self._follow(stages, order, resources, loan), int
                ):
                    await loan.grow(prepared)
        finally:
            await asyncio.to_thread(self.home.clear_partial_files)
        # The key's last other user may have been torn down just before this one referred to it.
        for key in keys_needed(prepared.artifact):
            async with self.keeper.holding(key):
                await stages.write(partial(_refer, prepared.artifact))
                await self.keeper.claim(key)
                if not await asyncio.to_thread(self.keeper.store.has, key):
                    raise StoreUnavailableError(
                        "The artifact was deleted from the store meanwhile."
                    )
        was_skipped = prepared.reused and stages.stage == "quantize"
        await stages.finish(partial(_keep, prepared), "skipped" if was_skipped else "done")
        if order.token is not None:
            await self.db.erase_deleted()

    async def store_draft_model(self) -> str | None:
        """The key of the server's draft model, which is quantized if need be."""
        key = None
        if model := self.settings.draft_model:
            log.info("preparing the draft model", model=model)
            options = build_options(self.settings).model_copy(
                update={"backend": "native", "quantization": "q8", "merge": True}
            )
            order = PrepareOrder(
                model=model,
                options=options,
                store=self.keeper.store.url,
                node_folder=self.runtime.node_folder,
            )
            try:
                key = (await self.runtime.run_job(PREPARE, order, lambda _: None)).artifact
            except PaddockError as error:
                raise ConfigurationError(
                    f"--draft takes auto, off, lookup or a model. {error.message}"
                ) from error
            await self.keeper.keep_for_drafts(key)
        return key

    def _order(self, session: Session, id: str) -> tuple[PrepareOrder, Resources]:
        submission = (row := find(session, id)).submission
        base = None
        if submission.base and (named := find(session, submission.base)).prepared:
            base = named.folder or named.spec["model_repo"], named.prepared.revision
        order = PrepareOrder(
            model=row.folder or submission.model_repo,
            revision=submission.revision,
            token=secret(session, id, HUB_TOKEN),
            base=base,
            ignores_adapter=submission.ignore_adapter,
            may_use_login=row.internal,
            options=build_options(self.settings, submission),
            upload=None if row.folder else row.upload_key,
            store=self.keeper.store.url,
            node_folder=self.runtime.node_folder,
        )
        return order, submission.resources

    async def _follow(
        self, stages: StageLog, order: PrepareOrder, resources: Resources, loan: Loan
    ) -> PreparedModel | int:
        """The job's result, or else the bytes of memory for want of which it was stopped."""
        events: asyncio.Queue[JobEvent | None] = asyncio.Queue()
        async with stages.hearing() as waiting:
            running = self.runtime.run_job(PREPARE, order, events.put_nowait, waiting, resources)
            job = asyncio.create_task(running)
            job.add_done_callback(lambda _: events.put_nowait(None))
            try:
                while (event := await events.get()) is not None:
                    if isinstance(event, Progress):
                        await stages.report(event)
                    elif loan.covers(event.memory_bytes):
                        await stages.finish(partial(_refer, event.key))
                        await stages.begin(event.stage)
                    else:
                        return event.memory_bytes
                return job.result()
            finally:
                await call_off(job)

    async def _send(self, stages: StageLog, folder: str) -> str:
        """Workers on other machines get a folder of the server's as they get an upload."""
        key = new_upload_key()

        def refer(session: Session, row: SubmissionRow) -> None:
            row.upload_key = key
            session.add(StoredRow(key=key))

        def put() -> None:
            with self.home.gathered(files_to_serve(Path(folder))) as links:
                self.keeper.store.put(key, links)

        await stages.write(refer)
        await asyncio.to_thread(put)
        return key


def _refer(key: str, session: Session, row: SubmissionRow) -> None:
    row.artifact_key = key
    for each in keys_needed(key):
        session.merge(StoredRow(key=each))


def _keep(prepared: PreparedModel, session: Session, row: SubmissionRow) -> None:
    row.prepared = prepared
    session.execute(delete(SecretRow).filter_by(submission_id=row.id, name=HUB_TOKEN))
    for stage in stages_of(session, row.id):
        if stage.name in STORING_STAGES and stage.status != "done":
            stage.status, stage.strikes, stage.error = "skipped", 0, None
    for line in prepared.summary():
        add_log(session, row.id, line, stage="quantize")
