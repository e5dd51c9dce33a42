"""How long a model takes to give its first token, against llama.cpp's own tools."""

import asyncio
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import aclosing, suppress
from pathlib import Path

import httpx2

from benchmarks.commands import BenchmarkError, say
from benchmarks.paddock_server import start_paddock
from benchmarks.peers import install
from benchmarks.scenarios.setting import Figure, Setting
from paddock.runtimes.local.replicas import ReplicaProcess
from paddock.spec.deployment import EngineOptions, ReplicaSpec
from paddock.spec.requests import GenerateRequest, TextPrompt

CONTEXT = 8192  # Paddock's default


def measure(setting: Setting) -> Iterator[Figure]:
    if not shutil.which("llama-server"):
        say("Start-up is not measured: put llama.cpp's llama-server on PATH.")
        return
    stored = install.llama_model(setting.source) / "model.gguf"
    ours, theirs = setting.medians(
        lambda: asyncio.run(_start_replica(setting)), lambda: _start_llama(stored, setting.threads)
    )
    yield Figure(
        "Stored artifact to first token in a new replica, against llama-server",
        f"{ours / theirs:.2f} times ({ours:.2f} s, {theirs:.2f} s)",
        "at most 1.5",
    )
    ours, theirs = setting.medians(lambda: _run_paddock(setting), lambda: _convert_llama(setting))
    yield Figure(
        "Checkpoint to a warm server, against llama.cpp's conversion to Q8_0 and start",
        f"{ours / theirs:.2f} times ({ours:.1f} s, {theirs:.1f} s)",
        "at most 1.3",
    )


async def _start_replica(setting: Setting) -> float:
    engine = EngineOptions(threads=setting.threads, max_context=CONTEXT)
    request = GenerateRequest(prompt=TextPrompt(text="Hello"), max_tokens=1)
    start = time.perf_counter()
    replica = await ReplicaProcess.start(
        ReplicaSpec(name="new", artifact=setting.artifact, engine=engine)
    )
    try:
        async with aclosing(replica.client.call(request)) as events:
            async for _ in events:
                pass
        return time.perf_counter() - start
    finally:
        await replica.stop()


def _run_paddock(setting: Setting) -> float:
    start = time.perf_counter()
    with start_paddock([setting.source.name], setting.threads) as server:
        server.post("/v1/completions", {"model": "default", "prompt": "Hello", "max_tokens": 1})
        return time.perf_counter() - start


def _convert_llama(setting: Setting) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        install.convert_to_gguf(setting.source, Path(scratch))
        return (
            time.perf_counter() - start + _start_llama(Path(scratch, "model.gguf"), setting.threads)
        )


def _start_llama(model: Path, threads: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"llama-server --host 127.0.0.1 --port {port} -t {threads} -c {CONTEXT} -m".split()
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        start = time.perf_counter()
        quiet = subprocess.DEVNULL
        with subprocess.Popen([*command, model], stdout=quiet, stderr=quiet) as process:
            try:
                while process.poll() is None:
                    with suppress(httpx2.TransportError):
                        if client.post(
                            "/completion", json={"prompt": "Hello", "n_predict": 1}
                        ).is_success:
                            return time.perf_counter() - start
                    time.sleep(0.02)
            finally:
                process.kill()
    raise BenchmarkError(f"llama-server ended with status {process.returncode}.")
