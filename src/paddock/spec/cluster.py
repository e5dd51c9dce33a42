"""Where the replicas run, as `GET /cluster` reports it."""

from typing import Literal

from paddock.spec.base import Record

RuntimeName = Literal["local", "ray", "kserve"]


class NodeGroup(Record):
    """The nodes of one type."""

    node_type: str
    healthy: int = 0
    pending: int = 0
    failed: int = 0
    max_nodes: int | None = None  # the autoscaler's limit
    resources: dict[str, float]  # of one node


class ResourceUse(Record):
    name: str  # "CPU", "GPU", "memory_mb" or "accelerator_type:L40S"
    used: float
    total: float


class Demand(Record):
    """Replicas or stages that wait for room, each needing `resources`."""

    resources: dict[str, float]
    count: int


class ReplicaReport(Record):
    state: Literal["starting", "running", "stopping"]
    node: str | None = None
    ongoing_requests: int | None = None


class ModelReplicas(Record):
    name: str
    target: int
    min_replicas: int
    max_replicas: int
    replicas: tuple[ReplicaReport, ...]
    waiting_for: str | None = None


class ClusterReport(Record):
    runtime: RuntimeName
    nodes: tuple[NodeGroup, ...]
    resources: tuple[ResourceUse, ...]
    demand: tuple[Demand, ...] = ()
    models: tuple[ModelReplicas, ...] = ()
