"""The runtime contract and more, against a real Kubernetes API with a stand-in controller."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager

import httpx2
import pytest

from paddock.backends.protocol import result_of
from paddock.errors import ConfigurationError
from paddock.model_files.reader import read_models
from paddock.replica import wire
from paddock.runtimes.kserve.manifest import on_its_own
from paddock.runtimes.kserve.replicas import KServeTiming
from paddock.runtimes.kserve.runtime import KServeRuntime, report_on
from paddock.runtimes.manifests import Site
from paddock.runtimes.ray.manifest import ray_service
from paddock.spec.cluster import RuntimeOptions
from paddock.spec.deployment import Autoscaling, Resources
from paddock.spec.service import LOAD_SECONDS
from tests.runtimes.contract import *  # noqa: F403
from tests.runtimes.contract import Harness, ask, stored_spec, under_its_own_name
from tests.support.backends import loaded_on
from tests.support.kserve_controller import ACCOUNT, MISSING_IMAGE, running_controller
from tests.support.kubernetes import CORE, SERVICES, running_kubernetes
from tests.support.processes import children
from tests.support.scripted_backend import until

pytestmark = [pytest.mark.anyio, pytest.mark.programs]

IMAGE = "registry.example.com/paddock:1"


class KServeHarness(Harness):
    def running_replicas(self):
        return len(children("runtimes.kserve.pod"))

    def kill_replica(self):
        (replica,) = children("runtimes.kserve.pod")
        replica.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with running_kubernetes(folder) as cluster, running_controller(cluster, folder):
        yield cluster


@pytest.fixture(scope="module")
def spec(tiny_artifact, s3_server):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_server.variables.items():
            patch.setenv(name, value)
        yield stored_spec(tiny_artifact, s3_server.new_url())


@pytest.fixture
def connect(cluster, spec, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    @asynccontextmanager
    async def connect(timing=KServeTiming(0.3, 1), **changes):  # noqa: B008
        fields = {"store": spec.store, "kubeconfig": cluster.kubeconfig, "image": IMAGE} | changes
        runtime = KServeRuntime(RuntimeOptions(home=tmp_path, **fields), timing)
        await runtime.start()
        try:
            yield runtime
        finally:
            await runtime.close()

    yield connect
    assert cluster.items(SERVICES) == cluster.items(f"{CORE}/secrets") == {}


@pytest.fixture
async def harness(connect):
    async with connect() as runtime:
        harness = KServeHarness(runtime)
        yield harness
        await harness.clean_up()


def secret_of(cluster, name):
    data = cluster.items(f"{CORE}/secrets")[name]["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


async def test_a_restart_adopts_and_prunes_and_no_secret_is_in_a_manifest(
    connect, spec, cluster, s3_server, monkeypatch
):
    async with connect() as runtime:
        await loaded_on(runtime, spec)
        await loaded_on(runtime, under_its_own_name(spec, "tiny_v2"))
    before = cluster.items(SERVICES)["tiny-v1"]
    assert s3_server.variables["AWS_SECRET_ACCESS_KEY"] not in json.dumps(before)
    async with httpx2.AsyncClient(base_url=before["status"]["url"], trust_env=False) as http:
        assert (await http.post(wire.PATH)).status_code == 401

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "rotated")
    async with connect() as runtime:
        await runtime.prune(keep={spec.key})
        model = await loaded_on(runtime, spec.named("tiny_v2"))
        (after,) = cluster.items(SERVICES).values()
        assert after["metadata"]["uid"] == before["metadata"]["uid"]
        assert secret_of(cluster, "tiny-v1")["AWS_SECRET_ACCESS_KEY"] == "rotated"
        assert (await result_of(model, ask(max_tokens=2))).completion_tokens == 2
        await model.close()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": MISSING_IMAGE}, "ImagePullBackOff: not found"),
        ({"service_account": "absent"}, 'FailedCreate.*"absent" not found.*--service-account'),
        ({"namespace": "n" * 41}, "up to 40 characters"),
        ({"image": None}, "--image must name"),
        ({"namespace": "other"}, r"forbidden.*deploy/rbac\.yaml"),
        ({"kubeconfig": __file__}, "Cannot use the kubeconfig"),
        ({"store": "/a/folder"}, "--artifact-url s3://"),
    ],
)
async def test_a_mistake_in_the_set_up_is_named(connect, spec, changes, message):
    with pytest.raises(ConfigurationError, match=message):
        async with connect(**changes) as runtime:
            await loaded_on(runtime, spec)


async def test_pods_with_an_account_get_no_credentials_and_may_run_on_knative(
    connect, spec, cluster, s3_server
):
    identity = {"metadata": {"name": "identity"}, "stringData": s3_server.variables}
    cluster.create(f"{CORE}/secrets", identity)
    spec = spec.model_copy(update={"autoscaling": Autoscaling(min_replicas=0)})
    async with connect(service_account=ACCOUNT) as runtime:
        model = await loaded_on(runtime, spec)
        assert "AWS_SECRET_ACCESS_KEY" not in secret_of(cluster, "tiny-v1")
        await model.close()
    cluster.admin.delete(f"{CORE}/secrets/identity")


def on_a_gpu(spec):
    return spec.model_copy(update={"resources": Resources(gpus=1)})


async def test_what_knative_refuses_by_default_is_named(connect, spec):
    async with connect(kserve_mode="knative") as runtime:
        with pytest.raises(ConfigurationError, match=r"\['tolerations'\].*podspec-tolerations"):
            await runtime.deploy(on_a_gpu(spec))


async def record_event(cluster, path, name, reason):
    await until(lambda: name in cluster.items(path))
    about = {"uid": cluster.items(path)[name]["metadata"]["uid"], "namespace": "default"}
    event = {"metadata": {"generateName": "event-"}, "involvedObject": about, "reason": reason}
    cluster.create(f"{CORE}/events", event)


async def test_a_node_that_is_coming_is_waited_for_until_the_deadline(connect, spec, cluster):
    async with connect(KServeTiming(0.3, 3, arrival_seconds=5 - LOAD_SECONDS)) as runtime:
        deploying = asyncio.create_task(runtime.deploy(on_a_gpu(spec).named("gpu_v1")))
        await record_event(cluster, f"{CORE}/pods", "gpu-v1", "TriggeredScaleUp")
        with pytest.raises(ConfigurationError, match=r"within 5 s\. Waiting for a node"):
            await deploying


async def test_a_cluster_without_knative_is_named(connect, spec, cluster):
    async with connect(KServeTiming(0.3, 3), service_account="absent") as runtime:  # so, no pod
        deploying = asyncio.create_task(runtime.deploy(spec))
        await record_event(cluster, SERVICES, "tiny-v1", "ServerlessModeRejected")
        with pytest.raises(ConfigurationError, match=r"needs Knative.*--kserve-mode standard"):
            await deploying


async def test_a_failed_pod_of_an_earlier_service_is_not_blamed_on_this_one(harness, spec, cluster):
    metadata = {"name": "earlier", "labels": {"serving.kserve.io/inferenceservice": "tiny-v1"}}
    container = {"name": "main", "image": IMAGE}
    cluster.create(f"{CORE}/pods", {"metadata": metadata, "spec": {"containers": [container]}})
    ended = {"state": {"terminated": {"exitCode": 1}}, "imageID": "", "ready": False}
    statuses = [container | ended | {"restartCount": 1}]
    cluster.set_status(f"{CORE}/pods/earlier", {"containerStatuses": statuses})
    try:
        model = await harness.deploy(spec)
        assert (await result_of(model, ask(max_tokens=2))).completion_tokens == 2
    finally:
        cluster.admin.delete(f"{CORE}/pods/earlier")


def test_nodes_are_grouped_by_type(cluster):
    for name, ready in (("a", "True"), ("b", "True"), ("c", "Unknown")):
        labels = {"node.kubernetes.io/instance-type": "g6e"}
        size = {"cpu": "7500m", "memory": "2Gi", "nvidia.com/gpu": "1"}
        status = {"allocatable": size, "conditions": [{"type": "Ready", "status": ready}]}
        cluster.create(
            "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status}
        )
    report = report_on(list(cluster.items("/api/v1/nodes").values()), [])
    (group,) = report.nodes
    assert (group.node_type, group.healthy, group.failed) == ("g6e", 2, 1)
    assert {r.name: r.total for r in report.resources} == {"CPU": 15, "GPU": 2, "memory_mb": 4096}


def test_a_ray_services_pods_are_valid(cluster):
    (model,) = read_models("a/b", {"gpus": 2, "accelerator_type": "A100"}).models
    config = ray_service(model, Site(IMAGE), None)["spec"]["rayClusterConfig"]
    for number, group in enumerate([config["headGroupSpec"], *config["workerGroupSpecs"]]):
        pod = group["template"] | {"metadata": {"name": f"ray-{number}"}}
        cluster.create(f"{CORE}/pods", pod)
        cluster.admin.delete(f"{CORE}/pods/ray-{number}").raise_for_status()


async def test_a_printed_manifest_serves_on_its_own_behind_its_key(cluster, tiny_artifact):
    name = "costs $$5 $(PADDOCK_HOST) `id`"
    (model,) = read_models(str(tiny_artifact), {"max_context": 128}, {"model_name": name}).models
    manifest = on_its_own(model, Site(IMAGE), None)
    key = {"metadata": {"name": "paddock"}, "stringData": {"api-key": "sesame"}}
    cluster.create(f"{CORE}/secrets", key)
    cluster.create(SERVICES, manifest)

    def status():
        return cluster.items(SERVICES)[manifest["metadata"]["name"]].get("status", {})

    await until(lambda: status().get("conditions") == [{"type": "Ready", "status": "True"}])
    question = {"model": name, "prompt": [5], "max_tokens": 1}
    async with httpx2.AsyncClient(base_url=status()["url"], trust_env=False) as http:
        assert (await http.post("/v1/completions", json=question)).status_code == 401
        http.headers["authorization"] = "Bearer sesame"
        assert (await http.post("/v1/completions", json=question)).status_code == 200
    cluster.admin.delete(f"{SERVICES}/{manifest['metadata']['name']}")
    cluster.admin.delete(f"{CORE}/secrets/paddock")
