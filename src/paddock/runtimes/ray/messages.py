"""What the server, its agent and its replicas tell each other."""

from typing import Any, Literal

from paddock.spec.base import Record
from paddock.spec.cluster import Demand, NodeGroup, ResourceUse

NAMESPACE = "paddock"
DEPLOYMENT = "replica"


class Announcement(Record):
    """A replica's own word on how it is."""

    doing: str = ""  # while it starts
    address: tuple[str, int] | None = None
    error: dict[str, Any] | None = None


class ReplicaView(Record):
    state: Literal["starting", "running", "stopping"]
    node: str | None
    said: Announcement | None


class ApplicationView(Record):
    target: int | None = None  # None until Serve has created the deployment
    deleting: bool = False
    replicas: dict[str, ReplicaView]
    error: dict[str, Any] | None = None  # of the last replica, if it failed to start


class ClusterView(Record):
    groups: tuple[NodeGroup, ...]
    groups_are_complete: bool  # no autoscaler can add a type that is not among them
    resources: tuple[ResourceUse, ...]
    demand: tuple[Demand, ...]
    free: tuple[dict[str, float], ...]  # on each node
    refused: tuple[dict[str, float], ...]  # demands for which the autoscaler will add no node
