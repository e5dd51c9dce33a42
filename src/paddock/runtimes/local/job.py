"""Runs a job in a child process, which sends back its progress and its result. Both sides."""

import pkgutil
import time

from paddock.environment import COMPUTE, HUB_AND_STORE, NETWORK, inherited
from paddock.replica.parent import Parent, run_child
from paddock.runtimes.local.child import Child
from paddock.runtimes.protocol import Plain, Post
from paddock.spec.progress import JobEvent, Progress, ReportJobEvent

_PROGRESS_SECONDS = 0.1
# Or glibc would hand each matrix's memory back to the system, and fault it in again for the next.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


async def run_in_child(call: Plain, post: Post) -> Plain:
    label = f"job {call['function'].partition(':')[2]}"
    variables = inherited(*COMPUTE, *NETWORK, with_secrets=HUB_AND_STORE) | _KEEP_FREED_MEMORY
    child = await Child.start(label, "paddock.runtimes.local.job", call, variables)
    try:
        while "progress" in (message := await child.receive()):
            post(message["progress"])
        return dict(message["result"])
    finally:
        await child.stop()


def _throttled(parent: Parent) -> ReportJobEvent:
    """Passes on every stage, each task's first and last report, and ten a second between them."""
    due: dict[str, float] = {}

    def report(progress: JobEvent) -> None:
        now = time.monotonic()
        if isinstance(progress, Progress):
            if progress.done < progress.total and now < due.get(progress.task, now):
                return
            due[progress.task] = now + _PROGRESS_SECONDS
        parent.send(progress=progress.model_dump())

    return report


def _work(parent: Parent) -> None:
    function = pkgutil.resolve_name(parent.order["function"])
    order = pkgutil.resolve_name(parent.order["takes"]).model_validate(parent.order["argument"])
    parent.send(result=function(order, _throttled(parent)).model_dump(mode="json"))


if __name__ == "__main__":
    run_child(_work)
