"""When a long step counts as a hang."""

from types import SimpleNamespace

import pytest

from paddock.replica import step_watch
from tests.support.scripted_backend import make_status


@pytest.mark.parametrize(
    ("device", "cores_used", "expected"),
    [
        ("cpu (avx2, 2 threads)", 0.05, (601, 600)),  # starved by other programs
        ("cpu (avx2, 2 threads)", 0.004, (61, 60)),  # it only answers the probes
        ("cuda:0 (H100)", 1, (61, 60)),
    ],
)
def test_a_step_gets_longer_only_while_it_computes_on_a_cpu(
    device, cores_used, expected, monkeypatch
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(step_watch, "time", clock)
    watch = step_watch.StepWatch(60, lambda: cores_used * clock.now)
    info = make_status().info.model_copy(update={"device": device})
    for clock.now in range(1000):
        status = make_status(step_seconds=clock.now).model_copy(update={"info": info})
        if limit := watch.overrun(status):
            break
    assert (clock.now, limit) == expected
