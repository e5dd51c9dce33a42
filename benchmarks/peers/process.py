"""A peer at one choice of settings, in a process of its own."""

import json
import select
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from benchmarks.commands import BenchmarkError, tail
from benchmarks.peers import install
from benchmarks.peers.catalog import Peer, Settings
from benchmarks.workloads import TEMPERATURE, TOP_K, Job

SPARE_TOKENS = 64  # jobs of one workload can differ in length by a few tokens


@dataclass(frozen=True)
class PeerProcess:
    name: str
    process: subprocess.Popen[str]
    log: IO[str]

    def run(self, job: Job, patience: float | None = None) -> float:
        """Seconds as the peer's own process saw them, so the pipe costs it nothing."""
        with suppress(BrokenPipeError):
            print(json.dumps(vars(job)), file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], patience)[0]:
            raise BenchmarkError(f"{self.name} took more than {patience:.1f} s.")
        answer = self.receive()
        lengths = [len(tokens) for tokens in answer["sequences"]]
        if lengths != [job.new_tokens] * job.sequences:
            raise BenchmarkError(
                f"{self.name} drew {lengths} tokens, not {job.sequences} times {job.new_tokens}."
            )
        return float(answer["seconds"])

    def receive(self) -> Any:
        assert self.process.stdout
        if line := self.process.stdout.readline():
            return json.loads(line)
        status = self.process.wait()
        self.log.seek(0)
        raise BenchmarkError(f"{self.name} ended with status {status}:\n{tail(self.log.read())}")


@contextmanager
def start_peer(
    peer: Peer, model: Path, threads: int, settings: Settings, sample: Job
) -> Iterator[PeerProcess]:
    """Load the model, with room for jobs like `sample`."""
    setup = {
        "model": str(model),
        "threads": threads,
        "settings": settings,
        "temperature": TEMPERATURE,
        "top_k": TOP_K,
        "sequences": sample.sequences,
        "longest": max(map(len, sample.prompts)) + sample.new_tokens + SPARE_TOKENS,
        "kv_tokens": sample.kv_tokens + SPARE_TOKENS,
    }
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [install.peer_python(), "-m", f"benchmarks.peers.{peer.worker}", json.dumps(setup)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**install.ENVIRONMENT, **peer.environment()},
        ) as process,
    ):
        try:
            engine = PeerProcess(peer.name, process, log)
            engine.receive()
            yield engine
        finally:
            process.kill()
