"""What an alias's owners may do to it. Each change holds for requests once it returns."""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.aliases.canaries import Canaries, end_canary, report_on
from paddock.db.aliases import clear_canary, note_change, remove_alias
from paddock.db.database import Database
from paddock.db.submissions import add_log, find, reactivate
from paddock.db.tables import AliasChangeRow, AliasRow, Canary, SubmissionRow
from paddock.errors import ConflictError, InvalidRequestError, ModelNotFoundError, QuotaError
from paddock.fleet.fleet import DEFAULT_ALIAS, Fleet
from paddock.spec.aliases import Action, AliasRecord, Promotion
from paddock.spec.keys import OPERATOR, Caller
from paddock.submissions.lifecycle import Lifecycle, require_status
from paddock.work.reconciler import Reconciler

MAX_ALIASES = 100  # of one developer
MAX_ROLLBACKS = 20  # in a row
HISTORY_SHOWN = 200
_ALIAS = re.compile(r"(?!.*_v\d+$)[A-Za-z0-9][A-Za-z0-9._-]{0,63}")  # never the form of an id


@dataclass(frozen=True)
class Aliases:
    db: Database
    reconciler: Reconciler
    fleet: Fleet
    lifecycle: Lifecycle
    canaries: Canaries

    async def promote(self, id: str, order: Promotion, caller: Caller = OPERATOR) -> None:
        """The alias changes only once the model is warm."""
        if not _ALIAS.fullmatch(name := order.alias):
            raise InvalidRequestError(
                "An alias has up to 64 letters, digits, dots, dashes and underscores, starts with "
                "a letter or a digit, and does not end as an id does, in _v and a number.",
                param="alias",
            )

        def check(session: Session) -> AliasRow | None:
            self._check_model(session, find(session, id), order, caller)
            if (row := session.get(AliasRow, name)) is None:
                self._check_new_name(session, name, caller)
            else:
                _require_owner(row, caller)
            if order.share < 100 and (row is None or row.submission_id == id):
                raise ConflictError(
                    f"A canary needs {name} to lead to another model. Promote that one first, "
                    "without --share.",
                    param="share",
                )
            if order.share < 100 and row is not None:
                _check_can_share(find(session, row.submission_id), find(session, id))
            return row

        def change(session: Session) -> None:
            if (row := check(session)) is None:
                row = AliasRow(
                    name=name, submission_id=id, owner=caller.user, internal=caller.is_admin
                )
                session.add(row)
            elif order.share == 100 and row.submission_id == id and row.canary is None:
                return
            action: Action = "canary" if order.share < 100 else "promoted"
            summary = (
                _start_canary(session, row, id, order.share)
                if action == "canary"
                else _move(session, row, id)
            )
            note_change(session, row, caller.user, action, id, summary, order.reason)
            add_log(session, id, f"{caller.user}: {summary}")

        await self.db.read(check)
        await self.lifecycle.load(id)
        await self.reconciler.commit(change)

    async def roll_back(self, name: str, reason: str = "", caller: Caller = OPERATOR) -> None:
        """It waits for no model to load. Requests that have begun end where they are."""

        def change(session: Session) -> None:
            _require_owner(row := _find(session, name), caller)
            if row.canary is not None:
                end_canary(session, row, caller.user, reason)
                return
            if not row.earlier:
                raise ConflictError(f"{name} has no earlier model. Promote the one that you want.")
            *rest, id = row.earlier
            target = find(session, id)
            reactivate(session, target, f"{caller.user} rolled {name} back to it.")
            if target.status != "deployed":
                raise ConflictError(
                    f"{name} last led to {id}, which is {target.status}. Promote another."
                )
            _writers(session, target)
            self.fleet.require_shown(id)
            summary = f"{name} was rolled back from {row.submission_id} to {id}."
            for each in (row.submission_id, id):
                add_log(session, each, f"{caller.user}: {summary}")
            row.submission_id, row.earlier, row.moved = id, rest, time.time()
            note_change(session, row, caller.user, "rolled back", id, summary, reason)

        await self.reconciler.commit(change)

    async def set_owners(self, name: str, owners: Sequence[str], caller: Caller = OPERATOR) -> None:
        """The user who made it stays an owner, since it counts against their quota."""

        def change(session: Session) -> None:
            _require_owner(row := _find(session, name), caller)
            if row.owner not in owners:
                raise ConflictError(
                    f"{row.owner} made {name}, and stays one of its owners.", param="owners"
                )
            row.co_owners = [each for each in dict.fromkeys(owners) if each != row.owner]
            summary = f"The owners are now {', '.join(row.owners)}."
            note_change(session, row, caller.user, "owners changed", row.submission_id, summary)

        await self.reconciler.commit(change)

    async def remove(self, name: str, caller: Caller = OPERATOR) -> None:
        def change(session: Session) -> None:
            _require_owner(row := _find(session, name), caller)
            remove_alias(session, row, caller.user)

        await self.reconciler.commit(change)

    async def get(self, name: str) -> AliasRecord:
        await self.canaries.counts.flush()
        return await self.db.read(lambda s: _record(s, _find(s, name), HISTORY_SHOWN))

    async def all(self) -> list[AliasRecord]:
        """With the last change of each."""
        query = select(AliasRow).order_by(AliasRow.name)
        await self.canaries.counts.flush()
        return await self.db.read(lambda s: [_record(s, row, 1) for row in s.scalars(query)])

    async def about(self, id: str) -> list[AliasRecord]:
        """Those that lead to a submission, or try it as a canary."""
        aliases = self.fleet.names.aliases.items()
        names = [n for n, a in aliases if id in (a.target, a.split and a.split.candidate)]
        return [await self.get(name) for name in sorted(names)]

    def _check_model(
        self, session: Session, row: SubmissionRow, order: Promotion, caller: Caller
    ) -> None:
        named = self.fleet.names.aliases.get(order.alias)
        # Whoever shares an alias may finish a colleague's canary.
        if not (named and named.split and named.split.candidate == row.id):
            caller.require_owner(row.owner, row.id)
        require_status(row, ("deployed",), "promoted")
        if not row.listed:
            raise ConflictError(f"{row.id} is run for the platform's own use, and takes no alias.")
        for each in _writers(session, row):
            if (problem := each.results.sanity and each.results.sanity.problem) and not order.force:
                remedy = "Read its replies, and force the promotion if they are what you want."
                raise ConflictError(
                    f"{each.id} is plainly broken. {problem} {remedy}", param="force"
                )
        if not (order.force and caller.is_admin):
            self.fleet.require_shown(row.id)

    def _check_new_name(self, session: Session, name: str, caller: Caller) -> None:
        if caller.is_admin:
            return
        if name == DEFAULT_ALIAS or self.fleet.names.is_anothers(name, caller):
            caller.require("admin", f"take the name {name}, which others' requests use")
        own = session.scalars(select(AliasRow.name).filter_by(owner=caller.user)).all()
        if len(own) >= MAX_ALIASES:
            raise QuotaError(f"A developer may have {MAX_ALIASES} aliases. Remove one first.")


def _writers(session: Session, row: SubmissionRow) -> list[SubmissionRow]:
    """Those that would answer for it. A blend with none is refused."""
    members = [find(session, id) for id in row.members or ()] or [row]
    if not (deployed := [each for each in members if each.status == "deployed"]):
        raise ConflictError(f"No member of the blend {row.id} is deployed. Redeploy one first.")
    return deployed


def _check_can_share(target: SubmissionRow, candidate: SubmissionRow) -> None:
    if target.kind != candidate.kind:
        cause = f"{target.id} and {candidate.id} answer different routes"
    elif target.kind == "embedding":
        cause = "two models' vectors cannot be compared, so an index must not mix them"
    else:
        return
    raise ConflictError(f"There can be no canary: {cause}. Leave out --share.", param="share")


def _move(session: Session, row: AliasRow, id: str) -> str:
    clear_canary(session, row)
    if (before := row.submission_id) == id:
        return f"{row.name} now leads to {id}."
    row.earlier = [*(row.earlier or ()), before][-MAX_ROLLBACKS:]
    row.submission_id, row.moved = id, time.time()
    return f"{row.name} now leads to {id}, in place of {before}."


def _start_canary(session: Session, row: AliasRow, id: str, share: float) -> str:
    """At a new share the counts begin again, but the candidate's users stay with it."""
    earlier = row.canary if row.canary and row.canary.candidate == id else None
    if earlier is None or earlier.share != share:
        clear_canary(session, row)
        salt = earlier.salt if earlier else secrets.token_hex(16)
        row.canary = Canary(candidate=id, share=share, started=time.time(), salt=salt)
    return f"{id} answers {share:g}% of the users of {row.name}."


def _find(session: Session, name: str) -> AliasRow:
    if not _ALIAS.fullmatch(name) or (row := session.get(AliasRow, name)) is None:
        raise ModelNotFoundError(f"There is no alias {name[:200]!r}. `paddock alias` lists them.")
    return row


def _require_owner(row: AliasRow, caller: Caller) -> None:
    owner = caller.user if caller.user in row.owners else ", ".join(row.owners)
    caller.require_owner(owner, f"The alias {row.name}")


def _record(session: Session, row: AliasRow, changes: int) -> AliasRecord:
    query = select(AliasChangeRow.change).filter_by(alias=row.name)
    return AliasRecord(
        alias=row.name,
        submission_id=row.submission_id,
        owners=row.owners,
        previous=row.earlier[-1] if row.earlier else None,
        canary=row.canary and report_on(row.submission_id, row.canary),
        history=tuple(session.scalars(query.order_by(AliasChangeRow.number.desc()).limit(changes))),
    )
