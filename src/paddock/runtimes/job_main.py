"""A local job's process: calls one function and sends back its progress and its result."""

import pkgutil
import time
from collections.abc import Callable

from paddock.replica.parent import Parent, run_child
from paddock.spec.preparation import Progress

_PROGRESS_SECONDS = 0.1


def _throttled(parent: Parent) -> Callable[[Progress], None]:
    """Passes on each task's first and last report, and ten a second between them."""
    due: dict[str, float] = {}

    def report(progress: Progress) -> None:
        now = time.monotonic()
        if progress.done >= progress.total or now >= due.get(progress.task, now):
            due[progress.task] = now + _PROGRESS_SECONDS
            parent.send(progress=progress.model_dump())

    return report


def _work(parent: Parent) -> None:
    function = pkgutil.resolve_name(parent.order["function"])
    order = pkgutil.resolve_name(parent.order["takes"]).model_validate(parent.order["argument"])
    parent.send(result=function(order, _throttled(parent)).model_dump(mode="json"))


if __name__ == "__main__":
    run_child(_work)
