"""Makes the fleet what the database says it should be."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.db.database import Database
from paddock.db.submissions import add_log
from paddock.db.tables import AliasRow, SubmissionRow
from paddock.errors import PaddockError
from paddock.fleet.deployment import Deployment
from paddock.fleet.fleet import Fleet
from paddock.fleet.name_table import Alias, Entry, NameTable, Split
from paddock.telemetry import get_logger
from paddock.work.deployer import Deployer, Template

MEND_SECONDS = 15.0  # between attempts to load a model that has failed to
_IDLE_SECONDS = 30.0

log = get_logger(__name__)


class _News(NamedTuple):
    rows: Sequence[Any]  # of the submissions that have changed
    arrivals: list[Template]
    aliases: dict[str, Alias]


class FleetSync:
    """It reads only the submissions that have changed since it last looked."""

    def __init__(self, db: Database, fleet: Fleet, deployer: Deployer) -> None:
        self._db = db
        self._fleet = fleet
        self._deployer = deployer
        self._inherited: set[str] = set()  # keys of replicas that an earlier server may have left
        self._last_change = 0
        self._mended_at = 0.0
        self._turn = asyncio.Lock()  # or an older reading could be applied after a newer one

    @property
    def is_draining(self) -> bool:
        return bool(self._fleet.leaving)

    async def start(self) -> None:
        await self.refresh()
        await self._prune(self._fleet.wanted_keys())

    async def refresh(self) -> None:
        async with self._turn:
            await self._refresh()

    async def enter(self, deployment: Deployment, mark: Callable[[], Awaitable[None]]) -> None:
        """Mark a submission deployed, and serve it from the replicas that proved it."""
        async with self._turn:
            await mark()
            self._fleet.add(deployment)
            await self._refresh()

    async def restore(self, *, pinned: bool) -> None:
        """Load the pinned models; or else the others, newest first, as far as memory allows."""
        fleet = self._fleet
        for deployment in reversed(fleet.deployments()):
            needed = deployment.status.info.memory_bytes
            fits = deployment.listing.listed and (needed or 0) <= fleet.memory.free_bytes
            if deployment.pinned == pinned and (pinned or fits):
                await _load_or_log(deployment)

    async def mend(self) -> None:
        """Load again what `/ready` waits for, since a load balancer sends no request that would."""
        if time.monotonic() < self._mended_at + MEND_SECONDS:
            return
        fleet = self._fleet
        targets = {alias.target for alias in fleet.names.aliases.values()} | fleet.names.pinned
        for deployment in {each for id in targets for each in fleet.members(id)}:
            if any(each and each.model.is_broken for each in (deployment, deployment.reward)):
                await _load_or_log(deployment)
        self._mended_at = time.monotonic()

    async def tidy(self) -> None:
        await self._fleet.memory.trim(_IDLE_SECONDS)
        if not self._inherited <= (wanted := self._fleet.wanted_keys()):
            await self._prune(self._inherited & wanted)  # one ended before it was adopted

    async def _prune(self, keep: set[str]) -> None:
        await self._deployer.runtime.prune(keep)
        self._inherited = keep

    async def _refresh(self) -> None:
        fleet = self._fleet
        news = await self._db.read(self._read)
        if not news.rows and news.aliases == fleet.names.aliases:
            return
        for row in news.rows:
            if row.status != "deployed" and fleet.get(row.id):
                fleet.remove(row.id)
        for template in news.arrivals:
            fleet.add(self._deployer.deployment_of(template))
        fleet.update(_revised(fleet.names, news))
        self._last_change = max((row.last_change for row in news.rows), default=self._last_change)

    def _read(self, session: Session) -> _News:
        table = SubmissionRow
        query = select(
            *(table.id, table.status, table.purpose, table.pinned_by, table.members),
            *(table.owner, table.internal, table.spec, table.results, table.last_change),
        )
        # A reward model is older than those that use it.
        query = query.where(table.last_change > self._last_change).order_by(table.number)
        rows = session.execute(query).all()
        models = (row.id for row in rows if row.status == "deployed" and not row.members)
        arrivals = [
            self._deployer.template(session, id) for id in models if not self._fleet.get(id)
        ]
        aliases = {each.name: _alias(each) for each in session.scalars(select(AliasRow))}
        return _News(rows, arrivals, aliases)


def _revised(names: NameTable, news: _News) -> NameTable:
    changed = {row.id for row in news.rows}
    listed = {row.id: _entry(row) for row in news.rows if row.purpose is None}
    live = [row for row in news.rows if row.status == "deployed"]
    blends = {id: members for id, members in names.blends.items() if id not in changed}
    return NameTable(
        entries={**names.entries, **listed},
        aliases=news.aliases,
        blends=blends | {row.id: row.members for row in live if row.members},
        pinned=(names.pinned - changed) | {row.id for row in live if row.pinned_by},
    )


def _alias(row: AliasRow) -> Alias:
    split = Split(c.candidate, c.share, c.salt, c.slow_seconds) if (c := row.canary) else None
    return Alias(row.submission_id, row.owners, row.internal, split)


def log_crashes(session: Session, crashes: Counter[tuple[str, str]]) -> None:
    for (id, cause), count in crashes.items():
        if session.get(SubmissionRow, id):  # a profile's own replica is no submission's
            times = f" That happened {count} times." * (count > 1)
            add_log(session, id, f"A replica {cause}. It is being replaced.{times}", "ERROR")


def _entry(row: Any) -> Entry:
    model_name = row.spec["model_name"]
    names = () if row.members else tuple(filter(None, (row.spec["model_repo"], model_name)))
    score = row.results.family_friendly_score
    return Entry(row.status, row.owner, row.internal, names, score, model_name)


async def _load_or_log(deployment: Deployment) -> None:
    """A model that fails here is tried again by its next request, which is told why."""
    try:
        await deployment.load()
    except PaddockError as error:
        log.error("a deployed model did not load", model=deployment.name, cause=error.message)
