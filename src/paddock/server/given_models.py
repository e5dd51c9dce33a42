"""The models given to `paddock run`: submitted unless they have been, pinned, and followed."""

from collections.abc import Callable, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.db.submissions import REMOTE_KEY, find, reactivate, set_status
from paddock.db.tables import SecretRow, SubmissionRow
from paddock.errors import ArtifactError, StageError
from paddock.fleet.fleet import DEFAULT_ALIAS
from paddock.server.platform import Platform
from paddock.spec.aliases import Promotion
from paddock.spec.keys import OPERATOR
from paddock.spec.records import SubmissionRecord
from paddock.spec.submission import Submission

Watch = Callable[[SubmissionRecord], None]


async def bring_up(platform: Platform, models: Sequence[Submission], watch: Watch) -> None:
    """One at a time, so that a failure stops the rest. The first chat model is the default."""
    known = [await platform.submissions.find_same(model) for model in models]
    await platform.db.write(_let_go, {row.id for row in known if row})
    ids, has_chat = list[str](), False
    for model, row in zip(models, known, strict=True):
        try:
            id = await _serve(platform, model, row.id if row else None, watch)
        except ArtifactError:  # its stored copy is gone or damaged, and a new submission mends it
            id = await _serve(platform, model, None, watch)
        ids.append(id)
        if not has_chat and platform.fleet.kind_of(id) == "chat":
            has_chat = True
            await _make_default(platform, id)
    if not has_chat:
        await _make_default(platform, ids[0])
    await platform.reconciler.commit(lambda session: _let_go(session, set(ids)))


async def _make_default(platform: Platform, id: str) -> None:
    # Promoting it again would end its canary at every restart.
    if platform.fleet.names.follow(DEFAULT_ALIAS, OPERATOR) != id:
        order = Promotion(alias=DEFAULT_ALIAS, force=True, reason="It was given to `paddock run`.")
        await platform.aliases.promote(id, order)


def _let_go(session: Session, kept: set[str]) -> None:
    """What an earlier run was given stays deployed, but takes no memory or time from this one."""
    for row in session.scalars(select(SubmissionRow).filter_by(pinned_by="run")):
        if row.id not in kept:
            row.pinned_by = None
            if row.status == "pending":
                set_status(session, row, "inactive", "`paddock run` was stopped before it ended.")


async def _serve(platform: Platform, model: Submission, known: str | None, watch: Watch) -> str:
    id = known or await platform.submissions.submit(model)

    def adopt(session: Session) -> None:
        row = find(session, id)
        row.pinned_by = row.pinned_by or "run"
        reactivate(session, row, "It was given to `paddock run`.")
        if model.remote and model.remote.api_key:  # keys are rotated
            key = model.remote.api_key.get_secret_value()
            session.merge(SecretRow(submission_id=id, name=REMOTE_KEY, value=key))

    logs = (await platform.records.get(id)).logs
    seen = logs[-1].number if known else 0
    await platform.db.write(adopt)
    platform.reconciler.wake()
    async for record in platform.records.follow(id, logs_after=seen):
        watch(record)
    if record.status != "deployed":
        raise StageError(record.status_reason)
    await (await platform.lifecycle.deployment(id)).load()
    return id
