"""What every runtime promises. To add one, add its harness to `HARNESSES`."""

import asyncio
import os
from contextlib import aclosing

import pytest

from paddock.errors import (
    ArtifactError,
    ContextLengthError,
    DownloadError,
    PaddockError,
    UnavailableError,
)
from paddock.runtimes.local import LocalRuntime
from paddock.spec.deployment import EngineOptions, ReplicaSpec
from paddock.spec.events import Finished
from paddock.spec.preparation import Progress
from paddock.spec.requests import GenerateRequest, TokenPrompt
from tests.support.processes import children
from tests.support.sample_jobs import OBEY, Instruction
from tests.support.scripted_backend import QUESTION, until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


class LocalHarness:
    """A runtime, and the ways to look behind it."""

    def __init__(self):
        self.runtime = LocalRuntime()

    def running_replicas(self):
        return len(children("replica"))

    def running_jobs(self):
        return len(children("runtimes"))

    def kill_replica(self):
        (replica,) = children("replica")
        replica.kill()


HARNESSES = {"local": LocalHarness}


@pytest.fixture(params=HARNESSES)
async def harness(request):
    harness = HARNESSES[request.param]()
    yield harness
    await harness.runtime.close()
    assert (harness.running_replicas(), harness.running_jobs()) == (0, 0)


@pytest.fixture
def spec(tiny_artifact):
    engine = EngineOptions(threads=1, max_context=512, kv_cache_mb=64)
    return ReplicaSpec(name="tiny_v1", artifact=tiny_artifact, engine=engine)


def ask(prompt_tokens=3, **fields):
    prompt = TokenPrompt(token_ids=(5,) * prompt_tokens)
    return GenerateRequest(prompt=prompt, ignore_eos=True, **fields)


LONG = ask(candidates=64, top_logprobs=20)  # 32,000 tokens, and more events than any buffer holds


async def last_event(service, request):
    return [event async for event in service.generate(request)][-1]


async def test_a_job_runs_elsewhere_and_reports_progress(harness):
    seen = []
    outcome = await harness.runtime.run_job(OBEY, Instruction(do="", text="é\n"), seen.append)
    assert outcome.text == "é\n"
    assert outcome.pid != os.getpid()
    assert seen == [Progress(task="work", done=done, total=3) for done in (0, 3)]


async def test_a_jobs_error_keeps_its_class(harness):
    with pytest.raises(DownloadError, match=r"^gated$") as caught:
        await harness.runtime.run_job(OBEY, Instruction(do="refuse", text="gated"), print)
    assert caught.value.param == "model"


async def test_a_jobs_bug_is_named(harness):
    with pytest.raises(PaddockError, match="KeyError: 'lost'"):
        await harness.runtime.run_job(OBEY, Instruction(do="raise", text="lost"), print)


async def test_cancelling_a_job_ends_it(harness):
    seen = []
    job = asyncio.create_task(harness.runtime.run_job(OBEY, Instruction(do="wait"), seen.append))
    await until(lambda: seen)
    assert harness.running_jobs() == 1
    job.cancel()
    await asyncio.wait([job])
    assert harness.running_jobs() == 0


async def test_a_service_answers_refuses_cancels_and_closes(harness, spec):
    service = await harness.runtime.deploy(spec)
    assert service.available
    assert service.latest_status.info.max_context == 512

    finished = await last_event(service, ask(max_tokens=4, candidates=2))
    assert (finished.prompt_tokens, finished.completion_tokens) == (3, 8)
    assert (await service.decide(QUESTION)).decisions[0].top in ("yes", "no")
    load = service.latest_status.load
    assert load.steps_total >= 4
    assert (load.kv_pages_in_use, load.running_sequences) == (0, 0)

    with pytest.raises(ContextLengthError):
        await last_event(service, ask(prompt_tokens=513))

    async with aclosing(service.generate(LONG)) as events:
        await anext(events)
        await anext(events)
        assert (await service.status()).load.kv_pages_in_use > 0
    await until(lambda: service.latest_status.load.kv_pages_in_use == 0)

    await service.close()
    assert not service.available
    with pytest.raises(UnavailableError):
        await service.decide(QUESTION)


async def test_a_replica_that_cannot_load_says_why(harness, tmp_path):
    with pytest.raises(ArtifactError, match="not an artifact"):
        await harness.runtime.deploy(ReplicaSpec(name="none", artifact=tmp_path))
    assert harness.running_replicas() == 0


async def test_cancelling_a_deployment_leaves_nothing(harness, spec):
    deploying = asyncio.create_task(harness.runtime.deploy(spec))
    await until(harness.running_replicas)
    deploying.cancel()
    await asyncio.wait([deploying])
    assert harness.running_replicas() == 0


async def test_a_dead_replica_fails_its_requests_and_is_replaced(harness, spec):
    service = await harness.runtime.deploy(spec)
    async with aclosing(service.generate(LONG)) as events:
        await anext(events)
        harness.kill_replica()
        with pytest.raises(UnavailableError):
            [event async for event in events]
    await until(lambda: service.restarts == 1 and service.available)
    assert isinstance(await last_event(service, ask(max_tokens=1)), Finished)
