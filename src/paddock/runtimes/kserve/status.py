"""Reads what Kubernetes, KServe and Knative say of a service that is not ready.

Their reasons are of three kinds. A failure is final. A snag may pass, but mostly needs a person.
Anything else is the ordinary wait, whatever it is called: Knative says `RevisionFailed` and KServe
`BlockedByFailedLoad` while a node boots, and a Deployment's own deadline is ten minutes.
"""

import json
from collections.abc import Iterable
from contextlib import suppress

from paddock.errors import ConfigurationError, OutOfMemoryError, PaddockError
from paddock.runtimes.manifests import Manifest

_BAD_IMAGES = ("InvalidImageName", "ErrImageNeverPull")
_CONTAINER_SNAGS = {
    "ErrImagePull": "Check --image",
    "ImagePullBackOff": "Check --image",
    "CreateContainerConfigError": "Check the Secrets that it names",
    "CreateContainerError": "Check --image, and the node",
}
_PODLESS_SNAGS = ("FailedCreate", "ReconcileFailed", "RevisionFailed", "ProgressDeadlineExceeded")


def condition(item: Manifest, kind: str) -> Manifest:
    return next((each for each in _conditions(item) if each["type"] == kind), {})


def is_ready(item: Manifest) -> bool:
    return condition(item, "Ready").get("status") == "True"


def unschedulable(pod: Manifest) -> str | None:
    """The scheduler's words, if it has found no node."""
    scheduled = condition(pod, "PodScheduled")
    return _words(scheduled) if scheduled.get("reason") == "Unschedulable" else None


def new_restarts(before: Iterable[Manifest], now: Iterable[Manifest]) -> int:
    """Pod by pod, since one that has gone takes its count with it."""

    def count(pod: Manifest) -> int:
        return sum(each.get("restartCount", 0) for each in _containers([pod]))

    known = {pod["metadata"]["uid"]: count(pod) for pod in before}
    return sum(max(0, count(pod) - known.get(pod["metadata"]["uid"], 0)) for pod in now)


def failure(service: Manifest, pods: list[Manifest]) -> PaddockError | None:
    """A pod's own account comes first."""
    for container in _containers(pods):
        state, last = container.get("state", {}), container.get("lastState", {})
        if (waiting := state.get("waiting", {})).get("reason") in _BAD_IMAGES:
            return ConfigurationError(f"A pod cannot start: {_words(waiting)}. Check --image.")
        ended = state.get("terminated") or (last.get("terminated") if waiting else None)
        if ended and ended.get("exitCode"):
            return _death(ended)
    model = service.get("status", {}).get("modelStatus", {})
    if model.get("transitionStatus") == "InvalidSpec":
        said = _words(model.get("lastFailureInfo") or {"reason": "InvalidSpec"})
        return ConfigurationError(f"KServe gave up: {said}.")
    for each in _conditions(service):
        if "must not set the field" in each.get("message", ""):
            return ConfigurationError(
                f"Knative refused the service: {_words(each)}. Turn on kubernetes.podspec-affinity "
                "and kubernetes.podspec-tolerations in its config-features, or use --kserve-mode "
                "standard."
            )
    return None


def snag(service: Manifest, pods: list[Manifest]) -> str | None:
    for container in _containers(pods):
        waiting = container.get("state", {}).get("waiting", {})
        if remedy := _CONTAINER_SNAGS.get(waiting.get("reason")):
            return f"A pod cannot start: {_words(waiting)}. {remedy}."
    for each in () if pods else _conditions(service):
        if each["status"] == "False" and each.get("reason") in _PODLESS_SNAGS:
            return (
                f"KServe has made no pod: {_words(each)}. Check the namespace's quota and "
                "policies, and --service-account."
            )
    return None


def obstacle(service: Manifest, pods: list[Manifest]) -> str:
    """What is being waited for, of whichever kind."""
    if said := next(filter(None, map(unschedulable, pods)), None):
        return f"Waiting for a node: {said}"
    for container in _containers(pods):
        if waiting := container.get("state", {}).get("waiting"):
            return f"Waiting for a pod: {_words(waiting)}"
        if not container.get("ready"):
            return "A pod is fetching and loading the model"
    return f"Waiting for KServe: {_words(condition(service, 'Ready')) or 'it has said nothing yet'}"


def _conditions(item: Manifest) -> list[Manifest]:
    return item.get("status", {}).get("conditions") or []


def _containers(pods: Iterable[Manifest]) -> list[Manifest]:
    return [each for pod in pods for each in pod.get("status", {}).get("containerStatuses") or ()]


def _death(ended: Manifest) -> PaddockError:
    if ended.get("reason") == "OOMKilled":
        return OutOfMemoryError("A pod was OOMKilled. Ask for more with `resources.memory_mb`.")
    last_line = "".join(ended.get("message", "").strip().splitlines()[-1:])
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        return PaddockError.from_wire(json.loads(last_line)["error"])
    return PaddockError(f"A pod ended with status {ended['exitCode']}. {last_line[:500]}".strip())


def _words(status: Manifest) -> str:
    return ": ".join(filter(None, (status.get("reason"), status.get("message"))))[:1000].rstrip(".")
