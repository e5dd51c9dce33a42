"""What the KServe and Ray manifests share, as plain data that needs no cluster and no extra.

A standalone container runs one model with no Paddock server behind it. Its model file travels in a
variable, not a ConfigMap, so that changing the file rolls the pods.
"""

import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from paddock.errors import ConfigurationError
from paddock.spec.cluster import KServeMode
from paddock.spec.deployment import Resources
from paddock.spec.submission import Submission

PORT = 8080
GPU = "nvidia.com/gpu"
GPU_PRODUCT = "nvidia.com/gpu.product"  # set by NVIDIA's GPU Feature Discovery
STORE_SECRET = "paddock-store"  # the operator's own S3 credentials, if there are any
USER_ID = 1000  # the images'
MAX_NAME = 36  # KServe and KubeRay add suffixes, and a DNS label has 63 characters
_NAME_AND_NAMESPACE = 63 - len("-0000-predictor-")  # share one label in KServe's host names
MAX_NAMESPACE = 40
KEY_SECRET = "paddock"  # with the keys `api-key` and, for a gated model, `hf-token`
STANDALONE_SCRIPT = (
    "set -e; folder=`mktemp -d`; "
    'printenv PADDOCK_MODEL_FILE > "$folder/model.yaml"; '
    'printenv PADDOCK_API_KEY > "$folder/key"; '
    'exec paddock run "$folder/model.yaml" --home "$folder/home" --api-key-file "$folder/key"'
)

Manifest = dict[str, Any]

_PRODUCTS = {
    "T4": ["Tesla-T4"],
    "V100": ["Tesla-V100-SXM2-16GB", "Tesla-V100-SXM2-32GB", "Tesla-V100-PCIE-16GB"],
    "A100-40G": ["NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB"],
    "A100-80G": ["NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe"],
    "H100": ["NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"],
}
_PRODUCTS["A100"] = _PRODUCTS["A100-40G"] + _PRODUCTS["A100-80G"]


@dataclass(frozen=True)
class Site:
    """What a cluster's operator settles for all models."""

    image: str
    namespace: str | None = None
    service_account: str | None = None
    kserve_mode: KServeMode = "auto"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w./:@-]{0,511}", self.image, re.ASCII):
            raise ConfigurationError(
                "--image must name Paddock's image in your registry, such as "
                "registry.example.com/paddock:TAG. deploy/Dockerfile builds it."
            )
        names = {"--namespace": self.namespace, "--service-account": self.service_account}
        for flag, name in names.items():
            if name is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name):
                raise ConfigurationError(f"{flag} takes lower-case letters, digits and dashes.")
        if len(self.namespace or "") > MAX_NAMESPACE:
            raise ConfigurationError(
                f"The namespace {self.namespace} leaves no room for a model's name in KServe's "
                f"host names. Give --namespace one of up to {MAX_NAMESPACE} characters."
            )
        if self.kserve_mode not in get_args(KServeMode):
            raise ConfigurationError("--kserve-mode must be auto, standard or knative.")

    def service_name(self, name: str) -> str:
        """A DNS label: underscores become dashes, runs of dashes one, and a letter comes first."""
        label = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
        room = min(MAX_NAME, _NAME_AND_NAMESPACE - len(self.namespace or ""))
        return (label if label[:1].isalpha() else f"m-{label}")[:room].rstrip("-")


def environment(variables: Mapping[str, object]) -> list[Manifest]:
    """The kubelet expands `$(NAME)` and `$$` in a value, so each dollar is doubled."""
    return [{"name": n, "value": str(value).replace("$", "$$")} for n, value in variables.items()]


def from_secret(variable: str, secret: str, key: str, *, optional: bool = False) -> Manifest:
    reference = {"name": secret, "key": key} | ({"optional": True} if optional else {})
    return {"name": variable, "valueFrom": {"secretKeyRef": reference}}


def container(name: str, image: str, resources: Resources) -> Manifest:
    """`resources` come from `pod_sizes`, so they name the memory."""
    cpus = math.ceil(1000 * (resources.cpus or 1))
    wanted = {"cpu": f"{cpus}m", "memory": f"{resources.memory_mb}Mi"}
    if resources.gpus:
        wanted[GPU] = str(math.ceil(resources.gpus))  # Kubernetes has no fractions of one
    return {
        "name": name,
        "image": image,
        "envFrom": [{"secretRef": {"name": STORE_SECRET, "optional": True}}],
        "resources": {"requests": wanted, "limits": wanted},
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def pod(main: Manifest, resources: Resources, account: str | None = None) -> Manifest:
    # A Service named `paddock` would otherwise set PADDOCK_PORT to a URL.
    spec: Manifest = {"containers": [main], "enableServiceLinks": False}
    if account:
        spec["serviceAccountName"] = account
    if resources.gpus:
        spec["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    if kind := resources.accelerator_type:
        values = _PRODUCTS.get(kind, [kind, f"NVIDIA-{kind}"[:63]])
        term = {"matchExpressions": [{"key": GPU_PRODUCT, "operator": "In", "values": values}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        spec["affinity"] = {"nodeAffinity": required}
    return spec


def standalone_metadata(submission: Submission, site: Site) -> Manifest:
    name = site.service_name((submission.model_name or submission.model_repo).rpartition("/")[2])
    return {"name": name} | ({"namespace": site.namespace} if site.namespace else {})


def standalone_variables(submission: Submission, store: str | None) -> dict[str, str]:
    if submission.remote or submission.upload:
        raise ConfigurationError("A manifest needs a Hub id, or a folder inside the image.")
    fields = submission.model_dump(
        mode="json", exclude={"resources", "autoscaling"}, exclude_unset=True
    )
    fields = {name: value for name, value in fields.items() if value is not None or name == "arena"}
    if submission.resources.gpus > 1:
        fields["resources"] = {"gpus": submission.resources.gpus}
    settings = {
        "PADDOCK_MODEL_FILE": to_yaml(fields),
        "PADDOCK_THREADS": str(math.ceil(submission.resources.cpus or 1)),
        "PADDOCK_LOG_FORMAT": "json",
    }
    return settings | ({"PADDOCK_ARTIFACT_URL": store} if store else {})


def standalone_secrets() -> list[Manifest]:
    return [
        from_secret("PADDOCK_API_KEY", KEY_SECRET, "api-key"),
        from_secret("HF_TOKEN", KEY_SECRET, "hf-token", optional=True),
    ]


class _Representer(RoundTripRepresenter):
    def represent_text(self, text: str) -> object:
        """Lines go in a block, which reads well in a diff, unless something needs escaping."""
        is_block = text.endswith("\n") and text[:1].strip() and text.replace("\n", "").isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if is_block else None)


_Representer.add_representer(str, _Representer.represent_text)


def to_yaml(*documents: object) -> str:
    yaml = YAML()
    yaml.version = (1, 1)  # as Kubernetes reads it, so that `no` and `on` are quoted
    yaml.width = 1 << 20
    yaml.Representer = _Representer
    yaml.representer.ignore_aliases = lambda data: True
    text = io.StringIO()
    yaml.dump_all(documents, text)
    lines = text.getvalue().splitlines(keepends=True)
    return "".join(line for line in lines if line not in ("%YAML 1.1\n", "...\n"))[len("---\n") :]
