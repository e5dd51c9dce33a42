"""Runs a job in a child process, which sends back its progress and its result. Both sides."""

import pkgutil
import sys
import time
from contextlib import redirect_stdout

from paddock.environment import COMPUTE, HUB_AND_STORE, NETWORK, collect_garbage_rarely, inherited
from paddock.replica.parent import Parent, run_child
from paddock.runtimes.local.child import Child
from paddock.runtimes.protocol import Plain, Post
from paddock.spec.progress import JobEvent, Progress, ReportJobEvent

_PROGRESS_SECONDS = 0.1
# Or glibc would hand each matrix's memory back to the system, and fault it in again for the next.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


async def start_child(function: str, *, ahead: bool = False) -> Child:
    """One that starts `ahead` of its order imports the function meanwhile."""
    label, imports = f"job {function.partition(':')[2]}", [function] if ahead else []
    variables = inherited(*COMPUTE, *NETWORK, with_secrets=HUB_AND_STORE) | _KEEP_FREED_MEMORY
    return await Child.start(label, "paddock.runtimes.local.job", variables, *imports)


async def run_in_child(call: Plain, post: Post, started: Child | None = None) -> Plain:
    child = started or await start_child(call["function"])
    try:
        child.order(call)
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


def _import_ahead(functions: list[str]) -> None:
    collect_garbage_rarely()
    with redirect_stdout(sys.stderr):  # a library's print is not a reply
        for function in functions:
            pkgutil.resolve_name(function)


if __name__ == "__main__":
    _import_ahead(sys.argv[1:])
    run_child(_work)
