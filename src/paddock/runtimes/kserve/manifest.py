"""KServe InferenceServices: one whose pods are a server's replicas, and one that stands alone."""

import math
from collections.abc import Mapping

from paddock.runtimes import manifests
from paddock.runtimes.loading import REPLICA_VARIABLES
from paddock.runtimes.manifests import Manifest, Site
from paddock.runtimes.pod_sizes import guess_weight_bytes, standalone_pod
from paddock.spec.deployment import Autoscaling, Resources
from paddock.spec.service import ServiceSpec, load_seconds
from paddock.spec.submission import Submission

API_VERSION = "serving.kserve.io/v1beta1"
REQUEST_SECONDS = 600  # the most that Knative allows by default
ARRIVAL_SECONDS = 3000  # for a node to boot, and to fetch the image and the weights
_PROBE_SECONDS = 5


def for_replicas(
    name: str, spec: ServiceSpec, site: Site, hang_seconds: float, labels: Mapping[str, str]
) -> Manifest:
    """The Secret of the same name gives the replicas' secret and the store's credentials."""
    variables = {
        "PADDOCK_SERVICE": spec.model_dump_json(exclude={"autoscaling"}, exclude_defaults=True),
        "PADDOCK_HANG_SECONDS": hang_seconds,
        **REPLICA_VARIABLES,
    }
    seconds = ARRIVAL_SECONDS + load_seconds(spec.least_bytes)
    main = _container(site.image, spec.resources, seconds, ready="/health")
    main["command"] = ["python", "-m", "paddock.runtimes.kserve.pod"]
    main["env"] += manifests.environment(variables)
    main["envFrom"].insert(0, {"secretRef": {"name": name}})  # the later source wins
    manifest = _manifest(main, site, spec.resources, spec.autoscaling, seconds)
    manifest["metadata"] = {"name": name} | manifest["metadata"]
    manifest["metadata"]["labels"] |= labels
    if spec.store:
        artifact = spec.store.partition("?")[0].rstrip("/") + f"/{spec.replica.artifact}"
        manifest["metadata"]["annotations"]["paddock/artifact"] = artifact
    return manifest


def on_its_own(submission: Submission, site: Site, store: str | None) -> Manifest:
    """Each pod is a whole `paddock run`, with the OpenAI, decision and chat routes."""
    submission = standalone_pod(submission)
    seconds = ARRIVAL_SECONDS + 2 * load_seconds(guess_weight_bytes(submission))  # it quantizes too
    main = _container(site.image, submission.resources, seconds, ready="/ready")
    main["command"] = ["sh", "-c", manifests.STANDALONE_SCRIPT]
    main["env"] += manifests.environment(manifests.standalone_variables(submission, store))
    main["env"] += manifests.standalone_secrets()
    manifest = _manifest(main, site, submission.resources, submission.autoscaling, seconds)
    manifest["metadata"] = manifests.standalone_metadata(submission, site) | manifest["metadata"]
    return manifest


def _container(image: str, resources: Resources, start_seconds: int, *, ready: str) -> Manifest:
    def probe(path: str, failures: int) -> Manifest:
        return {
            "httpGet": {"path": path, "port": manifests.PORT},
            "periodSeconds": _PROBE_SECONDS,
            "timeoutSeconds": _PROBE_SECONDS,
            "failureThreshold": failures,
        }

    return manifests.container("kserve-container", image, resources) | {
        "env": manifests.environment({"PADDOCK_HOST": "0.0.0.0", "PADDOCK_PORT": manifests.PORT}),
        "ports": [{"containerPort": manifests.PORT, "protocol": "TCP"}],
        "startupProbe": probe("/health", start_seconds // _PROBE_SECONDS),
        "readinessProbe": probe(ready, 2),
        "livenessProbe": probe("/health", 6),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _manifest(
    main: Manifest, site: Site, resources: Resources, scaling: Autoscaling, start_seconds: int
) -> Manifest:
    predictor = manifests.pod(main, resources, site.service_account) | {
        "minReplicas": scaling.min_replicas,
        "maxReplicas": scaling.most,
        "timeout": REQUEST_SECONDS,
        "automountServiceAccountToken": False,  # a cloud's identity mounts a token of its own
    }
    if resources.gpus:  # vLLM's processes talk through it, and a container's own has 64 MiB
        predictor["volumes"] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
        main["volumeMounts"] = [{"name": "shm", "mountPath": "/dev/shm"}]
    if site.kserve_mode == "knative" or (site.kserve_mode == "auto" and not scaling.min_replicas):
        annotations = {
            "serving.kserve.io/deploymentMode": "Knative",
            "autoscaling.knative.dev/target": str(math.ceil(scaling.target_ongoing_requests)),
            "autoscaling.knative.dev/initial-scale": str(scaling.first),
            "autoscaling.knative.dev/scale-down-delay": (
                f"{min(scaling.downscale_delay_seconds, 3600):.0f}s"
            ),
            "serving.knative.dev/progress-deadline": f"{start_seconds}s",
        }
    else:
        annotations = {"serving.kserve.io/deploymentMode": "Standard"}
        # Knative refuses this field, and takes it from the timeout.
        predictor["terminationGracePeriodSeconds"] = REQUEST_SECONDS
    return {
        "apiVersion": API_VERSION,
        "kind": "InferenceService",
        "metadata": {"labels": {"app.kubernetes.io/name": "paddock"}, "annotations": annotations},
        "spec": {"predictor": predictor},
    }
