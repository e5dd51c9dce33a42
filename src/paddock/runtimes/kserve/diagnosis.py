"""Reads the cluster's own reasons why an InferenceService is not ready."""

import json
from collections.abc import Iterable
from contextlib import suppress

from paddock.errors import ConfigurationError, OutOfMemoryError, PaddockError
from paddock.runtimes.manifests.pods import Manifest

_HOPELESS_WAITS = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_HOPELESS_STATES = ("InvalidSpec", "BlockedByFailedLoad")
_HOPELESS_REASONS = ("ProgressDeadlineExceeded", "RevisionFailed", "ReconcileFailed")


def condition(item: Manifest, kind: str) -> Manifest:
    conditions = item.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] == kind), {})


def is_ready(item: Manifest) -> bool:
    return condition(item, "Ready").get("status") == "True"


def unschedulable(pod: Manifest) -> str | None:
    """The scheduler's words, if it has found no node."""
    scheduled = condition(pod, "PodScheduled")
    return _words(scheduled) if scheduled.get("reason") == "Unschedulable" else None


def containers(pods: Iterable[Manifest]) -> list[Manifest]:
    return [each for pod in pods for each in pod.get("status", {}).get("containerStatuses") or ()]


def failure(service: Manifest, pods: list[Manifest]) -> PaddockError | None:
    """What waiting longer will not cure. A pod's own account comes first."""
    for container in containers(pods):
        state, last = container.get("state", {}), container.get("lastState", {})
        if (waiting := state.get("waiting", {})).get("reason") in _HOPELESS_WAITS:
            return ConfigurationError(f"A pod cannot start: {_words(waiting)}. Check --image.")
        ended = state.get("terminated") or (last.get("terminated") if waiting else None)
        if ended and ended.get("exitCode"):
            return _death(ended)
    model = service.get("status", {}).get("modelStatus", {})
    if model.get("transitionStatus") in _HOPELESS_STATES:
        said = _words(model.get("lastFailureInfo") or {"reason": model["transitionStatus"]})
        return ConfigurationError(f"KServe gave up: {said}.")
    for each in service.get("status", {}).get("conditions") or ():
        if each["status"] == "False" and each.get("reason") in _HOPELESS_REASONS:
            return ConfigurationError(f"KServe gave up: {_words(each)}.")
    return None


def obstacle(service: Manifest, pods: list[Manifest]) -> str:
    if said := next(filter(None, map(unschedulable, pods)), None):
        return f"Waiting for a node: {said}"
    for container in containers(pods):
        if waiting := container.get("state", {}).get("waiting"):
            return f"Waiting for a pod: {_words(waiting)}"
        if not container.get("ready"):
            return "A pod is fetching and loading the model"
    return f"Waiting for KServe: {_words(condition(service, 'Ready')) or 'it has said nothing yet'}"


def _death(ended: Manifest) -> PaddockError:
    if ended.get("reason") == "OOMKilled":
        return OutOfMemoryError("A pod was OOMKilled. Ask for more with `resources.memory_mb`.")
    last_line = "".join(ended.get("message", "").strip().splitlines()[-1:])
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        return PaddockError.from_wire(json.loads(last_line)["error"])
    return PaddockError(f"A pod ended with status {ended['exitCode']}. {last_line[:500]}".strip())


def _words(status: Manifest) -> str:
    return ": ".join(filter(None, (status.get("reason"), status.get("message"))))[:1000].rstrip(".")
