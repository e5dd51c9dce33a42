"""What every runtime promises. Each one's tests import these, and give `harness` and `spec`."""

import asyncio
import os
from contextlib import aclosing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from paddock.artifacts.home import Home
from paddock.artifacts.reader import Artifact
from paddock.artifacts.store import open_store
from paddock.artifacts.writer import ArtifactWriter
from paddock.backends.heads.features import FeatureReader, context_of
from paddock.backends.heads.head import Head, Network
from paddock.backends.protocol import result_of
from paddock.engine.adapter import encode_factors
from paddock.engine.architectures import build_graph
from paddock.errors import (
    ArtifactError,
    ConfigurationError,
    ContextLengthError,
    DownloadError,
    PaddockError,
    UnavailableError,
)
from paddock.evaluation.builtin import SAFETY_JUDGE_FOLDER
from paddock.fleet.deployment import AdaptedBackend, StoredAdapter
from paddock.fleet.fleet import Fleet
from paddock.quantize.orders import PREPARE, PrepareOrder
from paddock.spec.deployment import EngineOptions, ReplicaSpec, Resources
from paddock.spec.events import Finished
from paddock.spec.heads import Frozen, read_card
from paddock.spec.keys import Caller
from paddock.spec.labelled import after
from paddock.spec.model_folders import files_to_serve
from paddock.spec.progress import Progress, StageBegun
from paddock.spec.requests import ClassifyRequest, GenerateRequest, TokenPrompt
from paddock.spec.service import ServiceSpec
from tests.support.backends import add_to, loaded_on, reply_to
from tests.support.processes import children
from tests.support.sample_jobs import OBEY, Instruction
from tests.support.scripted_backend import QUESTION, until


class Harness:
    """A runtime, and the ways to look behind it: `running_replicas` and `kill_replica`."""

    def __init__(self, runtime):
        self.runtime = runtime
        self._models = []

    async def deploy(self, spec, *waiting):
        self._models.append(await loaded_on(self.runtime, spec, *waiting))
        return self._models[-1]

    def running_jobs(self):
        return len(children("runtimes.local.job"))

    async def clean_up(self):
        for model in self._models:
            await model.close()
        await until(lambda: self.running_replicas() == self.running_jobs() == 0)


def stored_spec(artifact, store_url):
    open_store(store_url, artifact.parent / "cache").put("tiny", artifact)
    engine = EngineOptions(threads=1, max_context=512, kv_cache_mb=64)
    replica = ReplicaSpec(name="tiny_v1", artifact="tiny", engine=engine)
    return ServiceSpec(replica=replica, store=store_url)


def changed(spec, **replica):
    return spec.model_copy(update={"replica": spec.replica.model_copy(update=replica)})


def under_its_own_name(spec, name):
    """Replicas that the cluster knows by a submission's id, as it knew all those of 0.1.0."""
    return spec.named(name).model_copy(update={"private": True})


def ask(prompt_tokens=3, **fields):
    prompt = TokenPrompt(token_ids=(5,) * prompt_tokens)
    return GenerateRequest(prompt=prompt, ignore_eos=True, **fields)


LONG = ask(candidates=64, top_logprobs=20)  # 32,000 tokens, and more events than any buffer holds


async def test_a_job_runs_elsewhere_and_reports_progress(harness):
    seen = []
    outcome = await harness.runtime.run_job(OBEY, Instruction(do="", text="é\n"), seen.append)
    assert outcome.text == "é\n"
    assert outcome.pid != os.getpid()
    first, last = (Progress(task="work", done=done, total=3) for done in (0, 3))
    assert seen == [first, StageBegun(stage="upload", key="work"), last]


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
    await until(lambda: harness.running_jobs() == 0)


async def test_a_service_answers_refuses_cancels_and_closes(harness, spec):
    model = await harness.deploy(spec)
    assert model.replicas.available
    assert model.latest_status.info.max_context == 512
    (report,) = (await harness.runtime.report()).models
    assert (report.name, [each.state for each in report.replicas]) == (spec.name, ["running"])
    assert "max_context" in harness.runtime.describe(spec)

    finished = await result_of(model, ask(max_tokens=4, candidates=2))
    assert (finished.prompt_tokens, finished.completion_tokens) == (3, 8)
    assert (await result_of(model, QUESTION)).decisions[0].top in ("yes", "no")
    load = model.latest_status.load
    assert load.steps_total >= 4
    assert (load.kv_pages_in_use, load.running_sequences) == (0, 0)

    with pytest.raises(ContextLengthError):
        await result_of(model, ask(prompt_tokens=513))

    async with aclosing(model.call(LONG)) as events:
        await anext(events)
        await anext(events)
        (replica,) = model.replicas.members.values()
        assert (await replica.client.status()).load.kv_pages_in_use > 0
    await until(lambda: model.latest_status.load.kv_pages_in_use == 0)

    replicas = model.replicas
    await model.close()
    assert not replicas.available
    with pytest.raises(UnavailableError):
        await result_of(model, QUESTION)


async def test_a_replica_that_cannot_load_says_why(harness, spec):
    with pytest.raises(ArtifactError, match="not in the store"):
        await harness.deploy(changed(spec, artifact=Path("absent")))
    await until(lambda: harness.running_replicas() == 0)


async def test_an_accelerator_that_nothing_has_is_named(harness, spec):
    resources = Resources(gpus=1, accelerator_type="Z9000")
    with pytest.raises(ConfigurationError, match=r"Z9000.*--gpus"):
        await harness.deploy(spec.model_copy(update={"resources": resources}))


async def test_cancelling_a_deployment_leaves_nothing(harness, spec):
    deploying = asyncio.create_task(harness.deploy(spec))
    await until(harness.running_replicas)
    deploying.cancel()
    await asyncio.wait([deploying])
    await until(lambda: harness.running_replicas() == 0)


async def test_a_dead_replica_fails_its_requests_and_is_replaced(harness, spec):
    model = await harness.deploy(spec)
    async with aclosing(model.call(LONG)) as events:
        await anext(events)
        await anext(events)
        harness.kill_replica()
        with pytest.raises(UnavailableError):
            [event async for event in events]
    await until(lambda: model.replicas.restarts == 1 and model.replicas.replica_count)
    assert isinstance(await result_of(model, ask(max_tokens=1)), Finished)


async def test_an_update_ends_no_stream_and_a_broken_one_changes_nothing(harness, spec):
    model = await harness.deploy(spec)
    shorter = spec.replica.engine.model_copy(update={"max_context": 256})
    async with aclosing(model.call(ask(max_tokens=100, candidates=8))) as events:
        await anext(events)
        model.spec = changed(spec, engine=shorter)
        await model.roll_over()
        assert model.latest_status.info.max_context == 256
        assert harness.running_replicas() == 2
        assert [event async for event in events][-1].completion_tokens == 800
    await until(lambda: harness.running_replicas() == 1)

    model.spec = changed(spec, artifact=Path("absent"))
    with pytest.raises(ArtifactError):
        await model.roll_over()
    assert isinstance(await result_of(model, ask(max_tokens=1)), Finished)


async def test_submissions_of_the_same_weights_share_a_replica_and_each_users_cache(harness, spec):
    fleet, prompt = Fleet(), ask(prompt_tokens=200, max_tokens=1)
    first, second = (add_to(fleet, harness.runtime, spec.named(id)) for id in ("a_v1", "a_v2"))

    async def cached_tokens(deployment, user):
        with deployment.admit(Caller(user=user)) as admitted:
            return (await result_of(admitted.backend, prompt)).cached_tokens

    async def served():
        return [(each.name, *each.shared_with) for each in (await harness.runtime.report()).models]

    try:
        assert await cached_tokens(first, "ada") == 0
        assert await cached_tokens(second, "bob") == 0
        assert await cached_tokens(second, "ada") > 0
        assert (harness.running_replicas(), await served()) == (1, [("a_v1", "a_v2")])
        await first.close()
        assert await cached_tokens(second, "bob") > 0
        assert await served() == [("a_v2",)]
    finally:
        await first.close()
        await second.close()
    await until(lambda: harness.running_replicas() == 0)


async def test_a_running_replica_takes_an_adapter_from_the_store(
    harness, spec, tiny_artifact, tmp_path
):
    model, base = await harness.deploy(spec), Artifact(tiny_artifact)
    head = build_graph(base.config).head
    factors = (
        np.ones((1, head.source.width), np.float32),
        np.eye(head.target.width, 1, -7, np.float32),
    )
    with ArtifactWriter(tmp_path / "adapter") as writer:
        writer.add_tensor(head.name, encode_factors(head, {"lm_head.weight": factors}))
        writer.add_text_files(tiny_artifact, base.config)
        writer.commit(base.info.model_copy(update={"base_revision": base.info.revision}))
    (store := open_store(spec.store, tmp_path / "cache")).put("adapter", tmp_path / "adapter")
    adapter = StoredAdapter("adapter", store.fetch if harness.runtime.on_this_machine else None)
    plain, adapted = [
        (await reply_to(backend, top_logprobs=0)).logprobs()
        for backend in (model, AdaptedBackend(model, adapter))
    ]
    assert plain != adapted
    assert harness.running_replicas() == 1


@pytest.mark.verify
async def test_a_trained_head_is_prepared_and_served(harness, spec, tiny_artifact, tmp_path):
    """As the built-in judge is: its folder reaches the job through the store."""
    request = ClassifyRequest(conversation=after("Hello"), replies=("Hi there.", "Go away."))
    reader = FeatureReader(Artifact(tiny_artifact), "safety", 1)
    features = list(reader.read(context_of("safety", request.conversation), request.replies))
    width, ones = features[0].shape[1], partial(np.ones, dtype=np.float32)
    network = Network(ones(width), ones(width), -ones((width, 1)), ones(1), ones((1, 1)), ones(1))
    own = {"base": Frozen(model=str(tiny_artifact)), "classifier": None, "outputs": ("good",)}
    head = Head(read_card(SAFETY_JUDGE_FOLDER).model_copy(update=own), network)
    for name, data in head.files().items():
        (tmp_path / name).write_bytes(data)
    with Home(tmp_path / "server").gathered(files_to_serve(tmp_path)) as links:
        open_store(spec.store, tmp_path / "cache").put("head", links)

    where = {"store": spec.store, "node_folder": harness.runtime.node_folder}
    order = PrepareOrder(model="judge", upload="head", **where)
    prepared = await harness.runtime.run_job(PREPARE, order, lambda _: None)
    model = await harness.deploy(changed(spec, artifact=Path(prepared.artifact)))
    assert model.latest_status.info.head == head.card
    first, second = (each.logits[0] for each in (await result_of(model, request)).replies)
    assert [first, second] == pytest.approx([head.logits(each)[0] for each in features])
    assert first != second
