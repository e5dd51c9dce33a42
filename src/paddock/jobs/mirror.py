"""Makes the fleet what the database says it should be."""

import asyncio
from collections.abc import Awaitable, Callable

from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.db.submissions import find
from paddock.db.tables import AliasRow, SubmissionRow
from paddock.errors import PaddockError
from paddock.fleet.deployment import Deployment
from paddock.fleet.fleet import Roster
from paddock.jobs.deploy import deployment_of
from paddock.jobs.site import Site
from paddock.jobs.template import Template
from paddock.telemetry import get_logger

log = get_logger(__name__)


class Mirror:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._turn = asyncio.Lock()  # or an older reading could be applied after a newer one

    async def refresh(self) -> None:
        async with self._turn:
            await self._refresh()

    async def enter(self, deployment: Deployment, mark: Callable[[], Awaitable[None]]) -> None:
        """Mark a submission deployed, and serve it from the replicas that proved it."""
        async with self._turn:
            await mark()
            self._site.fleet.add(deployment)
            await self._refresh()

    async def restore(self, *, pinned: bool) -> None:
        """Load the pinned models; or else the others, newest first, as far as memory allows."""
        fleet = self._site.fleet
        for deployment in reversed(fleet.deployments()):
            residence, needed = deployment.residence, deployment.status.info.memory_bytes
            fits = deployment.listing.listed and (needed or 0) <= fleet.memory.free_bytes
            if residence.pinned == pinned and (pinned or fits):
                await load_or_log(deployment)

    async def _refresh(self) -> None:
        fleet = self._site.fleet
        serving = {deployment.name for deployment in fleet.deployments()}
        roster, deployed, arrivals = await self._site.db.read(lambda s: self._read(s, serving))
        for id in serving - deployed:
            fleet.remove(id)
        for template in arrivals:
            fleet.add(deployment_of(self._site, template))
        fleet.update(roster)

    def _read(self, session: Session, serving: set[str]) -> tuple[Roster, set[str], list[Template]]:
        table = SubmissionRow
        rows = session.execute(
            select(table.id, table.status, table.purpose, table.pinned_by, table.members)
            .where(table.status != "torndown")
            .order_by(table.number)  # a reward model is older than those that use it
        ).all()
        live = [row for row in rows if row.status == "deployed"]
        roster = Roster(
            statuses={row.id: row.status for row in rows if row.purpose is None},
            aliases={each.name: each.submission_id for each in session.scalars(select(AliasRow))},
            blends={row.id: row.members for row in live if row.members},
            pinned={row.id for row in live if row.pinned_by},
        )
        models = [row.id for row in live if not row.members]
        settings, store = self._site.settings, self._site.store.url
        arrivals = [find(session, id) for id in models if id not in serving]
        return roster, set(models), [Template.of(session, row, settings, store) for row in arrivals]


async def load_or_log(deployment: Deployment) -> None:
    """A model that fails here is tried again by its next request, which is told why."""
    try:
        await deployment.load()
    except PaddockError as error:
        log.error("a deployed model did not load", model=deployment.name, cause=error.message)
