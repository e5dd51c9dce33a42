"""What Ray adds to a request, and what routing by prefix saves. See docs/guides/cluster.md."""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from unittest import mock

from benchmarks.isolation import can_isolate, is_isolated, isolated
from paddock.backends.protocol import result_of
from paddock.errors import PaddockError
from paddock.fleet.loaded_model import LoadedModel
from paddock.fleet.memory import MemoryBudget
from paddock.runtimes.choose import choose_runtime
from paddock.runtimes.replicas import Router
from paddock.spec.cluster import RuntimeOptions
from paddock.spec.deployment import Autoscaling, EngineOptions, ReplicaSpec, Resources
from paddock.spec.events import Finished
from paddock.spec.requests import ChatPrompt, GenerateRequest, Message, TextPrompt
from paddock.spec.service import ServiceSpec

REQUESTS = 300
CONVERSATIONS = 12
TURNS = 6
AT_ONCE = 4
_WORDS = "the a sea ship lamp road bread rain old quiet saw took made near after with and".split()  # noqa: SIM905


async def finish(service: LoadedModel, request: GenerateRequest) -> Finished:
    last = await result_of(service, request)
    assert isinstance(last, Finished)
    return last


async def latencies(services: dict[str, LoadedModel]) -> dict[str, list[float]]:
    """Milliseconds for one token. The runtimes take turns, so that drift falls on both."""
    request = GenerateRequest(prompt=TextPrompt(text="A"), max_tokens=1)
    times: dict[str, list[float]] = {name: [] for name in services}
    for _ in range(REQUESTS):
        for name, service in services.items():
            start = time.perf_counter()
            await finish(service, request)
            times[name].append(1000 * (time.perf_counter() - start))
    return times


async def hit_rate(service: LoadedModel, seed: int) -> float:
    """The share of prompt tokens that came from a cache, from each conversation's second turn."""
    rng, room = random.Random(seed), asyncio.Semaphore(AT_ONCE)
    answers: list[Finished] = []

    def say(role: str, words: int) -> Message:
        return Message(role=role, content=" ".join(rng.choices(_WORDS, k=words)))

    async def converse(messages: list[Message]) -> None:
        for turn in range(TURNS):
            prompt = ChatPrompt(messages=tuple(messages[: 2 * turn + 2]))
            async with room:
                answer = await finish(service, GenerateRequest(prompt=prompt, max_tokens=1))
            answers.extend([answer] if turn else [])

    scripts = [
        [say("system", 200), *(say(role, 20) for role in ["user", "assistant"] * TURNS)]
        for _ in range(CONVERSATIONS)
    ]
    await asyncio.gather(*map(converse, scripts))
    return sum(a.cached_tokens for a in answers) / sum(a.prompt_tokens for a in answers)


async def measure(artifact: Path, home: Path) -> None:
    engine = EngineOptions(threads=1, max_context=1024, kv_cache_mb=1024)
    spec = ServiceSpec(
        replica=ReplicaSpec(name="bench", artifact=artifact, engine=engine),
        resources=Resources(cpus=0.5),
        autoscaling=Autoscaling(min_replicas=2),
    )
    services = {}
    async with AsyncExitStack() as stack:
        for name in ("local", "ray"):
            runtime = choose_runtime(RuntimeOptions(runtime=name, home=home, store=str(home)))
            await runtime.start()
            stack.push_async_callback(runtime.close)
            services[name] = LoadedModel(spec, runtime, MemoryBudget())
            await services[name].load()
        while (await services["ray"].load()).replica_count < 2:
            await asyncio.sleep(0.1)

        times = await latencies(services)
        for name, values in times.items():
            cuts = statistics.quantiles(values, n=10)
            print(f"One token, {name}: median {cuts[4]:.2f} ms, p90 {cuts[8]:.2f} ms")
        added = statistics.median(times["ray"]) - statistics.median(times["local"])
        print(f"Ray adds {added:.2f} ms at the median of {REQUESTS} requests")

        print(f"Prefix hit rate, by affinity: {await hit_rate(services['ray'], seed=1):.1%}")
        dice = random.Random(0)
        with mock.patch.object(Router, "choose", lambda _, key, ongoing: dice.choice([*ongoing])):
            print(f"Prefix hit rate, at random: {await hit_rate(services['ray'], seed=2):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.on_ray", description=__doc__)
    parser.add_argument("artifact", type=Path, help="from `paddock quantize MODEL --out DIR`")
    artifact = parser.parse_args().artifact.resolve()
    if not is_isolated():
        if not can_isolate():
            sys.exit("error: this needs Linux's `unshare` and `ip`, to keep Ray off the network")
        sys.exit(subprocess.call(isolated(sys.executable, "-m", "benchmarks.on_ray", artifact)))
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch,
        mock.patch.dict("os.environ", HOME=scratch, RAY_TMPDIR=scratch),
    ):
        try:
            asyncio.run(measure(artifact, Path(scratch)))
        except PaddockError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
