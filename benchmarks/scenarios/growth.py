"""How time grows with the prompt, the candidates and the number of requests."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.paddock_server import start_paddock
from benchmarks.scenarios.setting import Figure, Setting
from benchmarks.workloads import WORKLOADS, Workload

REPLY, CROWD = WORKLOADS["reply"], WORKLOADS["crowd"]
LARGER = {
    "reply from 2,048 tokens to the whole context of 8,192": replace(REPLY, prompt_tokens=8064),
    "reply from 8 to 64 candidates": replace(REPLY, candidates=64),
    "crowd from 8 to 64 requests": replace(CROWD, prompts=64),
}


def measure(setting: Setting) -> Iterator[Figure]:
    with start_paddock([setting.artifact], setting.threads, "--max-queue=64") as server:

        def run(workload: Workload) -> float:
            return server.run(setting.prompts.job(workload))

        workloads = [REPLY, CROWD, *LARGER.values()]
        medians = setting.medians(*(partial(run, workload) for workload in workloads))
    seconds = dict(zip(workloads, medians, strict=True))
    for what, workload in LARGER.items():
        small, large = seconds[WORKLOADS[workload.name]], seconds[workload]
        yield Figure(what, f"{large / small:.1f} times ({small:.2f} s, {large:.2f} s)")
