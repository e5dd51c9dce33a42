"""One workload from start to end: tune the peers, start them, and time every engine."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from benchmarks.commands import say
from benchmarks.limits import ModelCost, limit_seconds, measure_peak
from benchmarks.paddock_server import NAME, PaddockServer
from benchmarks.peers.catalog import Peer, Settings
from benchmarks.peers.process import start_peer
from benchmarks.prompts import Prompts
from benchmarks.results import Results, Timing
from benchmarks.timing import Lane, interleave
from benchmarks.tuning import first_settings, tune
from benchmarks.workloads import ONE_CANDIDATE, Job, Workload

Tuning = Literal["once", "again", "never"]


@dataclass(frozen=True)
class Bench:
    servers: Sequence[PaddockServer]
    peers: Sequence[tuple[Peer, Path]]  # each with its copy of the model
    config: Mapping[str, Any]
    prompts: Prompts
    runs: int
    tuning: Tuning
    results: Results

    def measure(self, workload: Workload) -> None:
        sample = self.prompts.job(workload)
        tuned = [self._settings(peer, model, workload, sample) for peer, model in self.peers]
        say(f"Timing {workload.name}")
        with ExitStack() as stack:
            lanes = [
                Lane(server, workload, Timing(workload.name, server.name))
                for server in self.servers
                if workload.name in server.variant.workloads
            ]
            for (peer, model), settings in zip(self.peers, tuned, strict=True):
                starting = start_peer(peer, model, self.results.threads, settings, sample)
                timing = Timing(workload.name, peer.name, settings)
                lanes.append(Lane(stack.enter_context(starting), workload, timing))
            lanes += [
                Lane(server, ONE_CANDIDATE, Timing(ONE_CANDIDATE.name, NAME))
                for server in self.servers
                if (server.name, workload.name) == (NAME, "reply")
            ]
            interleave(lanes, self.prompts.job, self.runs)
        # Beside the timed runs, since a shared host's rates can drift by a quarter within an hour.
        peak = self.results.peaks[workload.name] = measure_peak(self.results.threads)
        cost = ModelCost.from_config(self.config)
        for lane in lanes:
            job = sample if lane.workload == workload else self.prompts.job(lane.workload)
            lane.timing.limit_seconds = limit_seconds(job, cost, peak)
            self.results.timings.append(lane.timing)

    def _settings(self, peer: Peer, model: Path, workload: Workload, job: Job) -> Settings:
        knobs = peer.knobs(workload, self.config)
        if self.tuning == "never":
            return first_settings(knobs)
        # Kept beside the converted model, so that it goes when the peer's version changes.
        key = repr((self.results.cpu, self.results.threads, workload, knobs))
        kept = model / f"tuned-{workload.name}-{hashlib.sha256(key.encode()).hexdigest()[:8]}.json"

        def time_with(settings: Settings, patience: float | None) -> float:
            with start_peer(peer, model, self.results.threads, settings, job) as engine:
                # The prompts' ends, which leave nothing in a prefix cache that the job could use.
                engine.run(Job([prompt[-32:] for prompt in job.prompts], 2, job.candidates))
                return engine.run(job, patience)

        if self.tuning == "again" or not kept.exists():
            say(f"Tuning {peer.name} for {workload.name}")
            kept.write_text(json.dumps(tune(knobs, time_with)))
        return dict(json.loads(kept.read_text()))
