"""The `deployment_config` and the resources that all of Ray's model files share."""

import re
from typing import Annotated

from pydantic import Field

from paddock.model_files.document import Node
from paddock.model_files.draft import Draft

Workers = Annotated[int, Field(ge=0, le=1 << 20)]

_AUTOSCALING = {
    "min_replicas": ("min_replicas",),
    "max_replicas": ("max_replicas",),
    "initial_replicas": ("initial_replicas",),
    "target_ongoing_requests": (
        "target_ongoing_requests",
        "target_num_ongoing_requests_per_replica",
    ),
    "upscale_delay_seconds": ("upscale_delay_s",),
    "downscale_delay_seconds": ("downscale_delay_s",),
}
_ACCELERATOR_RESOURCE = re.compile(r"accelerator_type[_:](.+)")
_SERVE_AUTO_MAX_REPLICAS = 100  # what `num_replicas: auto` means to Ray Serve


def read_deployment_config(config: Node, draft: Draft) -> None:
    if (count := config["num_replicas"]).value == "auto":
        count.take()
        draft.set("autoscaling.max_replicas", _SERVE_AUTO_MAX_REPLICAS, count)
    else:
        draft.copy("autoscaling.min_replicas", count)
    for field, names in _AUTOSCALING.items():
        draft.copy(f"autoscaling.{field}", *(config["autoscaling_config"][n] for n in names))


def read_accelerator(resources: Node, draft: Draft) -> None:
    """A custom resource such as `accelerator_type_a10` names it. The first that is read wins."""
    for name, node in resources.entries().items():
        if not (match := _ACCELERATOR_RESOURCE.fullmatch(name)) or match[1] == "cpu":
            continue
        # Aviary's clusters called AWS's A10G `a10`.
        kind = "A10G" if name == "accelerator_type_a10" else match[1].upper().replace("_", "-")
        if draft.get("resources.accelerator_type") in (None, kind):
            node.take()
            draft.set("resources.accelerator_type", kind, node)


def set_total(draft: Draft, field: str, each: Node, workers: int, default: float | None) -> None:
    """A replica is one process here, so it needs what all of its workers would."""
    if each or default is not None:
        draft.set(f"resources.{field}", workers * each.read(float, default or 0), each)
