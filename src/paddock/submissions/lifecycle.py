"""What an owner may do to a submission. Each change holds for requests once it returns."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.db.aliases import remove_alias
from paddock.db.database import Database
from paddock.db.submissions import ALIVE, add_log, find, reactivate, set_status, stages_of
from paddock.db.tables import AliasRow, SubmissionRow
from paddock.errors import ConflictError, StageError
from paddock.fleet.deployment import Deployment
from paddock.fleet.fleet import Fleet
from paddock.spec.keys import OPERATOR, Caller
from paddock.submissions.intake import Submissions
from paddock.work.reconciler import Reconciler

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Lifecycle:
    db: Database
    reconciler: Reconciler
    fleet: Fleet
    submissions: Submissions

    async def deployment(self, id: str) -> Deployment:
        """Wait for a submission's pipeline. Raises `StageError` unless it ends deployed."""
        while (row := await self.db.read(find, id)).status == "pending":
            await asyncio.sleep(_POLL_SECONDS)
        if row.status != "deployed":
            raise StageError(f"{id} is {row.status}. {row.status_reason}")
        await self.reconciler.apply()
        return self.fleet.get(id) or self.fleet.resolve(id, kind=None)

    async def deactivate(self, id: str, caller: Caller = OPERATOR, *, force: bool = False) -> None:
        """Stop serving it, or stop its pipeline, and keep its files."""

        def change(session: Session, row: SubmissionRow) -> None:
            require_status(row, ALIVE, "deactivated")
            if row.status != "inactive":
                if not force:
                    _require_no_alias(session, row)
                set_status(session, row, "inactive", f"Deactivated by {caller.user}.")

        await self._change(id, caller, change)

    async def redeploy(self, id: str, caller: Caller = OPERATOR) -> None:
        """Bring back an inactive or failed one. A deployed one's replicas are replaced."""

        def change(session: Session, row: SubmissionRow) -> None:
            if row.status == "failed" and row.listed:
                self.submissions.retry(session, row, caller)
            require_status(row, ALIVE, "redeployed")
            reactivate(session, row, f"Redeployed by {caller.user}.")

        before = self.fleet.get(id)
        await self._change(id, caller, change)
        if before is not None:
            await before.model.roll_over()
        await self.load(id)

    async def teardown(self, id: str, caller: Caller = OPERATOR, *, force: bool = False) -> None:
        """Free its replicas and files for good. Its record stays.

        So do other people's aliases for it, which they can roll back.
        """

        def change(session: Session, row: SubmissionRow) -> None:
            if row.status != "torndown":
                if not force:
                    _require_no_alias(session, row)
                set_status(session, row, "torndown", f"Torn down by {caller.user}.")
                for alias in session.scalars(select(AliasRow).filter_by(submission_id=id)).all():
                    if caller.is_admin or caller.user in alias.owners:
                        remove_alias(session, alias, caller.user, f"{id} was torn down.")
                for stage in stages_of(session, id):
                    if stage.is_open:
                        stage.status, stage.ended = "skipped", time.time()

        await self._change(id, caller, change)
        await self.db.erase_deleted()

    async def pin(self, id: str, caller: Caller = OPERATOR, *, pinned: bool = True) -> None:
        """A pin takes memory from everyone, so it is an admin's to give."""
        caller.require("admin", "pin or unpin a model")

        def change(session: Session, row: SubmissionRow) -> None:
            require_status(row, ALIVE, "pinned")
            row.pinned_by = "user" if pinned else None
            add_log(session, id, f"{'Pinned' if pinned else 'Unpinned'} by {caller.user}.")

        if pinned:
            await self.load(id)
        await self._change(id, caller, change)

    async def _change(
        self, id: str, caller: Caller, change: Callable[[Session, SubmissionRow], None]
    ) -> None:
        def checked(session: Session) -> None:
            row = find(session, id)
            caller.require_owner(row.owner if row.listed else OPERATOR.user, id)
            users = select(SubmissionRow.id).filter_by(reward_id=id)
            if user := session.scalar(users.where(SubmissionRow.status.in_(ALIVE))):
                raise ConflictError(f"{id} is the reward model of {user}, and goes when that does.")
            change(session, row)

        await self.reconciler.commit(checked)

    async def load(self, id: str) -> None:
        await self.reconciler.apply()
        for deployment in self.fleet.members(id):
            await deployment.load()


def _require_no_alias(session: Session, row: SubmissionRow) -> None:
    """Refuse to leave an alias without a model, whether it leads here or to a blend."""

    def needs_it(target: SubmissionRow) -> bool:
        members = (find(session, id) for id in target.members or ())
        return target is row or [each for each in members if each.status == "deployed"] == [row]

    aliases = session.execute(select(AliasRow.name, SubmissionRow).join(SubmissionRow))
    if names := sorted(name for name, target in aliases if needs_it(target)):
        raise ConflictError(
            f"{row.id} answers for the alias {', '.join(names[:20])}, whose requests would fail. "
            "Promote another model first, remove the alias, or use --force.",
            param="force",
        )


def require_status(row: SubmissionRow, statuses: tuple[str, ...], action: str) -> None:
    if row.status not in statuses:
        remedy = "Resubmit it" if row.status not in ALIVE else "See that it is deployed first"
        raise ConflictError(f"{row.id} is {row.status}, so it cannot be {action}. {remedy}.")
