import json
import re
from importlib.metadata import distribution

import jsonschema
import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from paddock.cli.main import app
from paddock.errors import ConfigurationError
from paddock.model_files.reader import read_model_file
from paddock.runtimes.kserve.manifest import for_replicas
from paddock.runtimes.manifests import Site
from paddock.runtimes.pod_sizes import replica_pod
from paddock.spec.deployment import RemoteModel, ReplicaSpec, Resources
from paddock.spec.service import ServiceSpec
from tests.support.kserve_controller import refusal_of

SCHEMAS = {"kserve": "inferenceservice_v1beta1.json", "rayservice": "rayservice_v1.json"}
GPU_FLAGS = ("--gpus=2", "--accelerator-type=L40S", "--artifact-url=s3://bucket/models")
SITE_FLAGS = ("--namespace=team", "--service-account=models", "--kserve-mode=knative")
SITE = Site("image")


def printed(*words):
    result = CliRunner().invoke(
        app, ["manifest", *map(str, words), "--image=example.com/p:1"], catch_exceptions=False
    )
    return list(YAML(typ="safe").load_all(result.stdout))


def closed(schema):
    """The same schema, refusing the keys that it does not know."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if schema.get("type") == "object" else {}
    return (strict if "properties" in schema else {}) | {k: closed(v) for k, v in schema.items()}


@pytest.fixture
def validator(shared_dir):
    def validator(kind):
        schema = json.loads((shared_dir / "data/kubernetes" / SCHEMAS[kind]).read_text())
        return jsonschema.Draft7Validator(closed(schema))

    return validator


@pytest.mark.parametrize("flags", [(), GPU_FLAGS, SITE_FLAGS])
@pytest.mark.parametrize("kind", SCHEMAS)
def test_printed_manifests_fit_the_published_schemas(validator, pytestconfig, kind, flags):
    (manifest,) = printed(pytestconfig.rootpath / "examples/model.yaml", f"--kind={kind}", *flags)
    validator(kind).validate(manifest)
    manifest["spec"]["misspelt"] = 1
    assert not validator(kind).is_valid(manifest)


def test_a_servers_manifest_fits_the_schema_and_holds_no_key(validator):
    remote = RemoteModel(url="http://example.com", model="m", api_key="sk-private")
    resources = Resources(cpus=0.5, memory_mb=900, gpus=1, accelerator_type="T4")
    spec = ServiceSpec(replica=ReplicaSpec(name="m_v1", remote=remote), resources=resources)
    manifest = for_replicas("m-v1", spec, SITE, 60, {"paddock/model": "m_v1"})
    validator("kserve").validate(manifest)
    assert "sk-private" not in json.dumps(manifest)


@pytest.mark.parametrize("text", ["no", " a\n", "a \n\n", "---\n...\n", "$(HOME) $$\x1b\u2028\n"])
def test_a_models_text_reaches_its_pod_unchanged_and_its_token_does_not(tmp_path, text):
    file = tmp_path / "model.json"
    fields = {"model_repo": "a/b", "hf_token": "hf_private", "formatter": {"bot_template": text}}
    file.write_text(json.dumps({"models": [fields, fields]}))
    first, second = printed(file, *GPU_FLAGS)
    assert (first["metadata"]["name"], second["metadata"]["name"]) == ("b-1", "b-2")
    assert "hf_private" not in json.dumps(first)
    (container,) = first["spec"]["predictor"]["containers"]
    (value,) = (each["value"] for each in container["env"] if each["name"] == "PADDOCK_MODEL_FILE")
    file.write_text(value.replace("$$", "$"))
    (model,) = read_model_file(file).models
    assert (model.formatter.bot_template, model.resources.gpus) == (text, 2)


def test_credentials_in_a_stores_url_are_refused():
    with pytest.raises(ConfigurationError, match="never in the URL"):
        printed("a/b", "--artifact-url=s3://me:secret@bucket")


@pytest.mark.parametrize(
    ("id", "name"),
    [
        ("chaiml-small-story-607-_8056_v17", "chaiml-small-story-607-8056-v17"),
        ("01-ai-yi_v1", "m-01-ai-yi-v1"),
    ],
)
def test_a_service_is_named_after_its_submission(id, name):
    assert SITE.service_name(id) == name


def test_a_long_namespace_shortens_the_name():
    (manifest,) = printed(f"a/{'b' * 50}", f"--namespace={'n' * 40}")
    manifest["metadata"]["name"] += "-0000"  # as when it is taken
    assert refusal_of(manifest) is None


@pytest.mark.parametrize("flag", ["--namespace=A", "--service-account=a b", "--kserve-mode=raw"])
def test_a_bad_name_or_mode_is_refused(flag):
    with pytest.raises(ConfigurationError, match=flag.partition("=")[0]):
        printed("a/b", flag)


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        (GPU_FLAGS, "Standard"),
        (["--min-replicas=0"], "Knative"),
        (["--min-replicas=0", "--kserve-mode=standard"], "Standard"),
        (SITE_FLAGS, "Knative"),
    ],
)
def test_the_mode_is_named_and_takes_the_manifest(flags, mode):
    (manifest,) = printed("a/b", *flags)
    assert manifest["metadata"]["annotations"]["serving.kserve.io/deploymentMode"] == mode
    assert refusal_of(manifest) is None


@pytest.mark.parametrize(
    ("resources", "limits"),
    [
        ({}, {"cpu": "1000m", "memory": "12800Mi"}),
        ({"gpus": 2}, {"cpu": "4000m", "memory": "20480Mi", "nvidia.com/gpu": "2"}),
        ({"cpus": 6, "memory_mb": 9000}, {"cpu": "6000m", "memory": "9000Mi"}),
    ],
)
def test_a_replicas_pod_is_sized_for_its_weights(resources, limits):
    replica = ReplicaSpec(name="m_v1", artifact="weights")
    spec = replica_pod(ServiceSpec(replica=replica, resources=resources, least_bytes=8 << 30))
    (pod,) = for_replicas("m-v1", spec, SITE, 60, {})["spec"]["predictor"]["containers"]
    assert pod["resources"] == {"requests": limits, "limits": limits}
    assert f"{spec.replica.engine.memory_mb}Mi" == limits["memory"]
    mounts = [mount["mountPath"] for mount in pod.get("volumeMounts", ())]
    assert mounts == ["/dev/shm"] * ("gpus" in resources)


def ray_cluster_of(*words):
    return printed(*words, "--kind=rayservice")[0]["spec"]["rayClusterConfig"]


@pytest.mark.parametrize(
    ("model", "gib"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 3),
        ("Qwen/Qwen2.5-7B-Instruct-1M", 12),
        ("microsoft/phi-4", 14),
        ("Qwen/Qwen3-30B-A3B", 48),
        ("mistralai/Mixtral-8x7B-v0.1", 88),
    ],
)
def test_a_printed_pod_is_sized_by_the_models_name(model, gib):
    (pod,) = printed(model)[0]["spec"]["predictor"]["containers"]
    (worker,) = ray_cluster_of(model)["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert pod["resources"] == worker["resources"]
    assert int(pod["resources"]["limits"]["memory"].removesuffix("Mi")) >> 10 == gib


def test_editing_a_ray_services_model_makes_a_new_cluster_and_the_old_one_drains():
    def template(*words):
        return ray_cluster_of(*words)["workerGroupSpecs"][0]["template"]

    assert template("a/b") != template("a/b", "--revision=next")
    assert template("a/b") == template("a/b", "--max-replicas=5")
    spec = printed("a/b", "--kind=rayservice")[0]["spec"]
    (application,) = YAML(typ="safe").load(spec["serveConfigV2"])["applications"]
    drain = application["deployments"][0]["graceful_shutdown_timeout_s"]
    assert spec["rayClusterDeletionDelaySeconds"] == drain


@pytest.mark.programs
def test_the_example_cluster_and_the_images_have_what_rays_launcher_needs(pytestconfig):
    example = YAML(typ="safe").load(pytestconfig.rootpath / "examples/ray-cluster.yaml")
    schema = distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(example, json.loads(schema.read_text()))
    for kind in example["available_node_types"].values():
        assert kind["node_config"]["IamInstanceProfile"]["Name"]
    for image in ("Dockerfile", "Dockerfile.cuda"):
        last_stage = (pytestconfig.rootpath / "deploy" / image).read_text().rpartition("\nFROM")[2]
        packages = re.search(r"apt-get install([^&]*)", last_stage)[1].split()
        assert {"openssh-client", "rsync"} <= set(packages)


def test_the_commands_of_manifests_that_are_already_applied_stay():
    spec = ServiceSpec(replica=ReplicaSpec(name="m_v1", artifact="weights"))
    (pod,) = for_replicas("m-v1", spec, SITE, 60, {})["spec"]["predictor"]["containers"]
    assert pod["command"] == ["python", "-m", "paddock.runtimes.kserve.pod"]
    (ray_service,) = printed("a/b", "--kind=rayservice")
    assert "paddock.runtimes.ray.standalone:build" in ray_service["spec"]["serveConfigV2"]
