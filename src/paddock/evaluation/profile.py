"""The profile: throughput and latency at rising concurrency, measured in the background."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from contextlib import aclosing

import numpy as np
from pydantic import BaseModel
from sqlalchemy.orm import Session

from paddock.concurrency import call_off, together
from paddock.db.database import Database
from paddock.db.tables import Results, SubmissionRow
from paddock.errors import ConflictError, PaddockError
from paddock.fleet.fleet import Fleet
from paddock.fleet.loaded_model import LoadedModel
from paddock.runtimes.protocol import Runtime
from paddock.spec.arena import EvaluationOrder
from paddock.spec.deployment import Autoscaling
from paddock.spec.records import Latency, TargetThroughput
from paddock.submissions.stress_check import Workload
from paddock.work.background import Task, TaskKind
from paddock.work.deployer import Deployer

BATCH_SIZES = (1, 2, 4, 8, 16, 32)
MIN_BATCH_SIZES = 2
MIN_REQUESTS = 6  # at each size, and at least two from each client
POLITE_TRIES = 4  # that stop when live work arrives, before one that does not
QUIET_SECONDS = 1.0
PATIENCE_SECONDS = 120.0


class _Cursor(BaseModel):
    latencies: list[Latency] = []


def profile_task(db: Database, fleet: Fleet, deployer: Deployer, target: float) -> TaskKind:
    """`target` is the mean latency, in seconds, past which no larger size is tried."""

    def accept(session: Session, row: SubmissionRow, order: EvaluationOrder) -> None:
        if row.members:
            raise ConflictError(f"{row.id} is a blend. Its members have the profiles.")

    async def run(task: Task) -> None:
        template = await db.read(deployer.template, task.id)
        alone = {"private": True, "autoscaling": Autoscaling()}
        spec = template.spec.named(f"{task.id}-profile").model_copy(update=alone)
        spare = LoadedModel(spec, deployer.runtime, fleet.memory, spec.least_bytes)
        latencies = task.resume(_Cursor).latencies
        async with aclosing(_Bench(task, fleet, deployer.runtime, spare)) as bench:
            for batch_size in BATCH_SIZES[len(latencies) :]:
                if len(latencies) >= MIN_BATCH_SIZES and latencies[-1].latency_mean > target:
                    break
                # Each size is a part of its own, since none says how long the rest will take.
                await task.progress(len(latencies), len(BATCH_SIZES), f"{batch_size} at once")
                latencies.append(await bench.measure(batch_size))
                await task.save(_Cursor(latencies=latencies))
                await task.log(_describe(latencies[-1]))
        await task.progress(len(latencies), len(latencies))
        at_target = throughput_at(target, latencies)
        await task.publish(Results(latencies=tuple(latencies), throughput_at_target=at_target))

    return TaskKind("profile", run, automatic=True, accept=accept)


class _Bench:
    def __init__(self, task: Task, fleet: Fleet, runtime: Runtime, spare: LoadedModel) -> None:
        self._task = task
        self._fleet = fleet
        self._runtime = runtime
        self._spare = spare
        self._uses_spare = True

    async def measure(self, batch_size: int) -> Latency:
        traffic = self._fleet.traffic
        for tries in itertools.count():
            await traffic.lull(PATIENCE_SECONDS, QUIET_SECONDS)
            measuring = asyncio.create_task(self._run(batch_size))
            disturbance = asyncio.create_task(traffic.live.busy.wait())
            try:
                await asyncio.wait([measuring, disturbance], return_when=asyncio.FIRST_COMPLETED)
                if not disturbance.done() or tries == POLITE_TRIES:
                    latency = await measuring
                    return latency.model_copy(update={"disturbed": disturbance.done()})
            finally:
                await call_off(disturbance, measuring)
                self._spare.last_used = 0.0  # so that it is the first to go for a live model
        raise AssertionError

    async def aclose(self) -> None:
        await self._spare.close()

    async def _run(self, batch_size: int) -> Latency:
        deployment, model = self._fleet.resolve(self._task.id), await self._choose_replica()
        workload = Workload(
            deployment.served_by(model), deployment.reward_backend, deployment.recipe
        )
        with model.in_use():
            await model.load()
            if deployment.reward is not None:
                await deployment.reward.load()
            return await measure(workload, batch_size)

    async def _choose_replica(self) -> LoadedModel:
        live, spare = self._fleet.resolve(self._task.id), self._spare
        if self._uses_spare and spare.replicas is None:
            needed = live.status.info.memory_bytes or spare.nbytes
            try:
                has_room = await self._runtime.has_room(live.submission.resources)
                if has_room and needed <= self._fleet.memory.free_bytes:
                    await spare.load()
            except PaddockError as error:
                await self._task.log(f"A temporary replica did not start: {error.message}")
            if spare.replicas is None:
                self._uses_spare = False
                await self._task.log("With no room for another replica, it uses the live one.")
        return spare if self._uses_spare else live.model


async def measure(workload: Workload, batch_size: int) -> Latency:
    """`batch_size` clients each send their next request when their last is answered."""
    rounds = max(2, -(-MIN_REQUESTS // batch_size))

    async def client() -> list[float]:
        return [(await workload.time_one()).seconds for _ in range(rounds)]

    began = time.perf_counter()
    seconds = np.ravel(await together(*(client() for _ in range(batch_size))))
    return Latency(
        batch_size=batch_size,
        throughput=len(seconds) / (time.perf_counter() - began),
        latency_mean=float(seconds.mean()),
        latency_p50=float(np.percentile(seconds, 50)),
        latency_p90=float(np.percentile(seconds, 90)),
    )


def throughput_at(target: float, latencies: Sequence[Latency]) -> TargetThroughput:
    """The most that keeps the mean latency within the target, interpolating between sizes."""
    within = [each.throughput for each in latencies if each.latency_mean <= target]
    for low, high in itertools.pairwise(latencies):
        if low.latency_mean <= target < high.latency_mean:
            share = (target - low.latency_mean) / (high.latency_mean - low.latency_mean)
            within.append(low.throughput + share * (high.throughput - low.throughput))
    return TargetThroughput(latency=target, throughput=max(within, default=None))


def _describe(latency: Latency) -> str:
    return (
        f"batch size {latency.batch_size}: {latency.throughput:.2f} requests a second, mean "
        f"{latency.latency_mean:.2f} s, p50 {latency.latency_p50:.2f}, "
        f"p90 {latency.latency_p90:.2f}{', disturbed by other work' * latency.disturbed}"
    )
