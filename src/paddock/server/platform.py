"""Everything that a server does, apart from speaking HTTP, built from the settings."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

from paddock.access.keys import Keys
from paddock.access.usage import UsageBook
from paddock.aliases.aliases import Aliases
from paddock.aliases.canaries import Canaries
from paddock.arena.battles import Battles
from paddock.arena.feedback import FeedbackBook
from paddock.arena.judged_battles import JudgedBattles
from paddock.arena.leaderboard import Leaderboards
from paddock.arena.refits import Refits
from paddock.arena.voters import Pseudonyms
from paddock.artifacts.home import Home
from paddock.artifacts.store import Store, open_store
from paddock.db.database import Database
from paddock.db.expiry import delete_expired
from paddock.db.leases import Leases
from paddock.db.opening import open_database
from paddock.engine.machine import available_memory_bytes
from paddock.errors import UnavailableError
from paddock.evaluation.judges import Judges
from paddock.evaluation.profile import profile_task
from paddock.evaluation.safety import safety_task
from paddock.fleet.fleet import Fleet
from paddock.fleet.memory import MIB, MemoryBudget
from paddock.protocols.responses.store import ResponseStore
from paddock.runtimes.choose import runtime_for
from paddock.runtimes.protocol import Runtime
from paddock.settings import Settings
from paddock.submissions.intake import Submissions
from paddock.submissions.lifecycle import Lifecycle
from paddock.submissions.pipeline import Pipeline
from paddock.submissions.records import Records
from paddock.submissions.store_keeper import StoreKeeper
from paddock.submissions.storing import Storer
from paddock.telemetry import get_logger
from paddock.turns.book import TurnBook
from paddock.turns.forgetting import Eraser
from paddock.work.background import Background
from paddock.work.deployer import Deployer
from paddock.work.fleet_sync import FleetSync, log_crashes
from paddock.work.reconciler import Reconciler
from paddock.work.write_behind import WriteBehind

CLUSTER_JOBS = 256

log = get_logger(__name__)


class Platform:
    """Only the code that starts a process gets all of it. A feature is handed what it uses."""

    def __init__(
        self,
        settings: Settings,
        home: Home,
        db: Database,
        leases: Leases,
        store: Store,
        runtime: Runtime,
    ) -> None:
        self.settings, self.home, self.db, self.store = settings, home, db, store
        self.runtime, on_cluster = runtime, not runtime.on_this_machine
        self.fleet = fleet = Fleet(_memory(settings, runtime), settings.min_family_friendly)
        self._crashes = WriteBehind(db, log_crashes)
        fleet.on_crash = lambda id, cause: self._crashes.add((id, cause))
        self._deployer = deployer = Deployer(settings, store.url, runtime, fleet)
        self.fleet_sync = sync = FleetSync(db, fleet, deployer)
        self.reconciler = reconciler = Reconciler(db, leases, sync)
        self.background = Background(db, leases, reconciler, settings.stage_seconds)

        self.keys = Keys(db)
        self.usage = UsageBook(db)
        reconciler.followers.append(self.keys.refresh)

        self.turns = TurnBook(db, settings.store_turns)
        self.responses = ResponseStore(db, self.turns.withdraw)
        reconciler.chores["expiry"] = lambda: delete_expired(db)

        self.leaderboards = Leaderboards(db, settings.eligibility)
        self.records = Records(db, [self.leaderboards.record_section])
        self.submissions = Submissions(db, reconciler, settings, on_cluster=on_cluster)
        self.lifecycle = Lifecycle(db, reconciler, fleet, self.submissions)
        self.store_keeper = StoreKeeper(db, leases, store, fleet)
        reconciler.chores["sweep"] = self.store_keeper.sweep
        self._storer = storer = Storer(settings, db, home, self.store_keeper, runtime, fleet.memory)
        pipeline = Pipeline(settings, db, leases, fleet, sync, deployer, storer, self.background)
        # On one machine a pipeline takes every core. A cluster should see the whole backlog.
        reconciler.add_crew(
            pipeline.backlog, settings.max_jobs or (CLUSTER_JOBS if on_cluster else 1)
        )

        self.canaries = Canaries(db, fleet)
        reconciler.chores["canaries"] = self.canaries.end_deserted
        self.aliases = Aliases(db, reconciler, fleet, self.lifecycle, self.canaries)

        self.judges = Judges(settings, db, fleet, self.submissions, self.lifecycle, self.records)
        fleet.open_screen = self.judges.open_screen
        self.refits = Refits(db, fleet, settings, on_retire=reconciler.wake)
        pseudonyms = Pseudonyms(db)
        self.battles = Battles(db, fleet, pseudonyms, settings, on_vote=self.refits.wake)
        self.feedback = FeedbackBook(db, fleet, pseudonyms, settings, self.canaries)
        self.eraser = Eraser(db, self.turns, pseudonyms)
        self.background.register(
            profile_task(db, fleet, deployer, settings.target_latency),
            safety_task(fleet, self.judges),
            JudgedBattles(db, fleet, self.judges, self.refits, settings.rubric_file).task,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Pending submissions are resumed, and deployed ones load when they are asked for."""
        await self.keys.refresh()
        self._deployer.draft_key = await self._storer.store_draft_model()
        await self.fleet_sync.start()
        loops = (self.reconciler.run(), self.refits.run(), self.store_keeper.keep_tidying())
        behind = (self.usage.counts, self.canaries.counts, self._crashes, self.turns.unwritten)
        tasks = list(map(asyncio.create_task, (*loops, *(each.run() for each in behind))))
        try:
            yield self
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.judges.close()
            await self.refits.settle()
            await self.fleet.close()


@asynccontextmanager
async def open_platform(
    settings: Settings, runtime: Runtime | None = None
) -> AsyncIterator[Platform]:
    """It works until the block ends. However that happens, no child process outlives it."""
    home = Home(settings.home)
    store = open_store(settings.artifact_url or home.artifacts, home.cache)
    home.create()
    runtime = runtime or runtime_for(settings)
    async with AsyncExitStack() as stack:
        db, leases = await stack.enter_async_context(
            open_database(settings.database_url, home.folder)
        )
        home.clear_partial_files()
        stack.callback(home.clear_partial_files)
        try:
            await asyncio.to_thread(store.prepare)
        except UnavailableError as error:  # models in this node's cache can still serve
            log.warning("the artifact store does not answer", cause=error.message)
        stack.push_async_callback(runtime.close)
        await runtime.start()
        yield await stack.enter_async_context(
            Platform(settings, home, db, leases, store, runtime).running()
        )


def _memory(settings: Settings, runtime: Runtime) -> MemoryBudget:
    if not runtime.on_this_machine:
        return MemoryBudget()
    if settings.memory_mb is None:
        return MemoryBudget(available_memory_bytes())
    return MemoryBudget(settings.memory_mb * MIB, strict=True)
