"""What the Ray runtime does beyond the contract."""

import asyncio
from contextlib import aclosing

import pytest
import ray
from ray import serve

from paddock.backends.protocol import result_of
from paddock.errors import ConfigurationError, UnauthorizedError, UnavailableError
from paddock.replica.client import ReplicaClient, ReplicaLostError
from paddock.spec.deployment import Autoscaling, Resources
from paddock.spec.events import Finished
from tests.runtimes.contract import LONG, ask, under_its_own_name
from tests.support.backends import loaded_on
from tests.support.ray_cluster import (
    ADDRESS,
    CLIENT_ADDRESS,
    Link,
    client_servers,
    replica_processes,
)
from tests.support.sample_jobs import OBEY, Instruction
from tests.support.scripted_backend import QUESTION, until

pytestmark = pytest.mark.anyio


def pids():
    return {process.pid for process in replica_processes()}


async def test_a_restart_adopts_what_is_wanted_and_prunes_the_rest(connect, spec, cluster):
    async with connect() as runtime:
        kept, _ = await asyncio.gather(
            loaded_on(runtime, spec), loaded_on(runtime, under_its_own_name(spec, "tiny_v2"))
        )
        before = pids()
        assert cluster.cached_on(kept.replicas.report().replicas[0].node) == ["tiny"]

    async with connect() as runtime:
        await runtime.prune(keep={spec.key})
        model = await loaded_on(runtime, spec.named("tiny_v2"))
        assert isinstance(await result_of(model, ask(max_tokens=1)), Finished)
        await until(lambda: len(pids()) == 1)
        assert pids() < before

        (replica,) = model.replicas.view.replicas.values()
        host, port = replica.said.address
        with pytest.raises(UnauthorizedError):
            await ReplicaClient(f"http://{host}:{port}", "a guess").status()
        details = serve.context._get_global_client().get_serve_details()
        assert [app["route_prefix"] for app in details["applications"].values()] == [None]
        await model.close()


@pytest.mark.verify
async def test_a_folder_store_that_workers_cannot_see_is_refused(connect, private):
    with pytest.raises(ConfigurationError, match="2 of Ray's 2 worker nodes cannot see"):
        async with connect(store=str(private / "store")):
            pass


async def test_a_wrong_address_is_refused_at_once(connect):
    with pytest.raises(ConfigurationError, match=r"Could not join Ray at 127\.0\.0\.1:9"):
        async with connect("127.0.0.1:9"):
            pass


@pytest.mark.verify
async def test_over_the_client_port_alone(connect, spec):
    # With no time to answer, the nodes seem to be out of reach.
    async with connect(CLIENT_ADDRESS, direct_seconds=0) as runtime:
        assert (await runtime.run_job(OBEY, Instruction(do="", text="hi"), print)).text == "hi"
        model = await loaded_on(runtime, spec)
        assert (await result_of(model, ask(max_tokens=50))).completion_tokens == 50
        assert (await result_of(model, QUESTION)).decisions[0].top in ("yes", "no")
        async with aclosing(model.call(LONG)) as events:
            await anext(events)
            await anext(events)
        await until(lambda: model.latest_status.load.kv_pages_in_use == 0)
        await model.close()


@pytest.mark.verify
async def test_joining_is_tried_again_if_the_heads_process_for_it_dies(connect, caplog):
    async def kill_the_next():
        await until(lambda: client_servers() - earlier)
        for process in client_servers() - earlier:
            process.kill()

    earlier, killing = client_servers(), asyncio.create_task(kill_the_next())
    async with connect(CLIENT_ADDRESS) as runtime:
        assert (await runtime.run_job(OBEY, Instruction(do="", text="hi"), print)).text == "hi"
    await killing
    assert "could not take this client" in caplog.text


@pytest.mark.verify
async def test_a_link_that_rays_client_gave_up_on_is_made_again(connect, spec, monkeypatch):
    monkeypatch.setenv("RAY_CLIENT_RECONNECT_GRACE_PERIOD", "3")
    with Link() as link:
        async with connect(link.address, direct_seconds=0) as runtime:
            model = await loaded_on(runtime, spec)
            before = pids()
            with link.cut():
                await until(lambda: not model.replicas.available)
                with pytest.raises(UnavailableError, match="out of reach"):
                    await result_of(model, ask(max_tokens=1))
            await until(lambda: model.replicas.replica_count)
            assert isinstance(await result_of(model, ask(max_tokens=1)), Finished)
            assert (await runtime.run_job(OBEY, Instruction(do="", text="hi"), print)).text == "hi"
            assert pids() == before
            await model.close()


@pytest.mark.verify
async def test_an_adopted_applications_next_replica_has_todays_credentials(
    connect, spec, monkeypatch
):
    async with connect() as runtime:
        await loaded_on(runtime, spec)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "one that S3 will be heard to refuse")
    async with connect() as runtime:
        model = await loaded_on(runtime, spec)
        (replica,) = replica_processes()
        replica.kill()
        await until(lambda: model.replicas.view.error)
        assert "refused access" in model.replicas.view.error["message"]
        await model.close()


@pytest.mark.verify
async def test_orphans_go_and_other_peoples_applications_stay(connect, spec):
    async with connect(orphan_seconds=3) as runtime:
        theirs = serve.deployment(ray_actor_options={"num_cpus": 0})(lambda: "still here")
        await asyncio.to_thread(serve.run, theirs.bind(), name="theirs")
        await runtime.prune(keep=())
        await loaded_on(runtime, spec)
    await until(lambda: not pids())
    with ray.init(ADDRESS):
        assert await serve.get_app_handle("theirs").remote() == "still here"
        serve.delete("theirs")


@pytest.mark.verify
async def test_a_lost_node_fails_only_the_streams_that_had_begun(connect, spec, cluster):
    """Each node has one replica and one stage, and nothing else fits."""
    scaling = Autoscaling(min_replicas=2)
    async with connect() as runtime:
        spec = spec.model_copy(update={"autoscaling": scaling})
        model = await loaded_on(runtime, spec)
        await until(lambda: model.replicas.replica_count == 2)
        doomed, spared = (replica.node for replica in model.replicas.report().replicas)
        assert doomed != spared

        progress, waits = [], []
        stages = [
            asyncio.create_task(
                runtime.run_job(OBEY, Instruction(do="wait"), progress.append, waits.append)
            )
            for _ in range(2)
        ]
        await until(lambda: len(progress) == 2)
        assert not await runtime.has_room(Resources())
        streams = [model.call(ask(length, candidates=32)) for length in (3, 4)]
        for stream in streams:
            await anext(stream)
            await anext(stream)
        plain = [ask(5 + number, max_tokens=400, stream=False) for number in range(8)]
        answers = asyncio.gather(*(result_of(model, request) for request in plain))
        await until(
            lambda: min(each.ongoing_requests for each in model.replicas.report().replicas) > 1
        )

        cluster.kill_worker(doomed)
        assert [answer.completion_tokens for answer in await answers] == [400] * 8
        ends = await asyncio.gather(*map(drain, streams), return_exceptions=True)
        assert {type(end) for end in ends} == {Finished, ReplicaLostError}

        cluster.add_worker()
        await until(lambda: model.replicas.replica_count == 2 and len(progress) == 3)
        assert any("node was lost" in reason for reason in waits)
        async with asyncio.timeout(120):  # Ray calls a node dead only after several health checks
            while await count_nodes(runtime) != (3, cluster.lost):
                await asyncio.sleep(0.5)
        for stage in stages:
            stage.cancel()
        await asyncio.wait(stages)
        await model.close()


async def count_nodes(runtime):
    groups = (await runtime.report()).nodes
    return sum(each.healthy for each in groups), sum(each.failed for each in groups)


async def drain(stream):
    return [event async for event in stream][-1]
