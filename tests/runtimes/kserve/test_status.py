"""Statuses as Kubernetes, KServe 0.20 and Knative write them."""

import pytest

from paddock.runtimes.kserve.status import failure, new_restarts, snag


def service(reason, **model):
    ready = {"type": "Ready", "status": "False", "reason": reason, "message": "Why."}
    return {"status": {"conditions": [ready], "modelStatus": model}}


def pod(reason):
    return {"status": {"containerStatuses": [{"state": {"waiting": {"reason": reason}}}]}}


UNAVAILABLE, CREATING = service("MinimumReplicasUnavailable"), [pod("ContainerCreating")]


@pytest.mark.parametrize(
    ("service", "pods", "kind"),
    [
        (UNAVAILABLE, [], "wait"),
        (service("RevisionFailed", transitionStatus="BlockedByFailedLoad"), CREATING, "wait"),
        (service("ReconcileFailed"), CREATING, "wait"),
        (service("ProgressDeadlineExceeded"), CREATING, "wait"),
        (service("ReconcileFailed"), [], "snag"),
        (service("RevisionFailed"), [], "snag"),
        (service("FailedCreate"), [], "snag"),
        (UNAVAILABLE, [pod("CreateContainerConfigError")], "snag"),
        (UNAVAILABLE, [pod("ErrImagePull")], "snag"),
        (UNAVAILABLE, [pod("InvalidImageName")], "failure"),
        (service("", transitionStatus="InvalidSpec"), [], "failure"),
    ],
)
def test_what_will_pass_is_told_from_what_will_not(service, pods, kind):
    found = "failure" if failure(service, pods) else "snag" if snag(service, pods) else "wait"
    assert found == kind


def pods(**restarts):
    return [
        {"metadata": {"uid": uid}, "status": {"containerStatuses": [{"restartCount": count}]}}
        for uid, count in restarts.items()
    ]


def test_a_pod_that_goes_neither_takes_its_restarts_back_nor_hides_anothers():
    assert new_restarts(pods(a=3, b=1), pods(b=1)) == 0
    assert new_restarts(pods(a=3, b=1), pods(b=2, c=1)) == 2
