"""Times engines in turn, so that a noisy minute falls on all of them alike."""

import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psutil

from benchmarks.commands import BenchmarkError, say
from benchmarks.results import Timing
from benchmarks.workloads import Job, Workload

IDLE_WINDOW_SECONDS = 0.3
IDLE_CPU_SECONDS = 0.015  # one tick of the kernel's clock
IDLE_TRIES = 100


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def process(self) -> subprocess.Popen[str]: ...

    def run(self, job: Job) -> float:
        """Seconds. Raises `BenchmarkError` unless the engine did just the work asked for."""


@dataclass(frozen=True)
class Lane:
    engine: Engine
    workload: Workload
    timing: Timing


def interleave(lanes: Sequence[Lane], new_job: Callable[[Workload], Job], runs: int) -> None:
    """Fill in each lane's seconds. Round 0 is a warm-up, and is not counted."""
    engines = [lane.engine for lane in lanes]
    workloads = dict.fromkeys(lane.workload for lane in lanes)
    for number in range(runs + 1):
        jobs = {workload: new_job(workload) for workload in workloads}
        first = number % len(lanes)
        for lane in (*lanes[first:], *lanes[:first]):
            wait_until_idle(engines)
            seconds = lane.engine.run(jobs[lane.workload])
            label = f"run {number}" if number else "warm-up"
            say(f"  {seconds:6.2f} s {lane.engine.name}, {lane.workload.name}, {label}")
            if number:
                lane.timing.seconds.append(seconds)


def wait_until_idle(engines: Sequence[Engine]) -> None:
    """Thread pools spin for a while after their work, and would take cores from the next engine."""
    for _ in range(IDLE_TRIES):
        before = [cpu_seconds(engine) for engine in engines]
        time.sleep(IDLE_WINDOW_SECONDS)
        busy = {
            engine.name
            for engine, start in zip(engines, before, strict=True)
            if cpu_seconds(engine) - start > IDLE_CPU_SECONDS
        }
        if not busy:
            return
    raise BenchmarkError(f"{', '.join(busy)} stays busy with no work, which would slow the others.")


def cpu_seconds(engine: Engine) -> float:
    total = 0.0
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(engine.process.pid)
        for process in (parent, *parent.children(recursive=True)):
            times = process.cpu_times()
            total += times.user + times.system
    return total
