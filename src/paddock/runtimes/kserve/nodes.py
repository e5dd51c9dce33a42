"""The cluster report, from Kubernetes' nodes and this server's own pods."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from lightkube.utils.quantity import parse_quantity

from paddock.runtimes.demand import demand_of
from paddock.runtimes.kserve.diagnosis import condition, is_ready, unschedulable
from paddock.runtimes.kserve.replicas import KServeReplicas
from paddock.runtimes.manifests.pods import GPU, Manifest
from paddock.spec.cluster import ClusterReport, Demand, NodeGroup, ResourceUse

_TYPE_LABEL = "node.kubernetes.io/instance-type"
_UNITS = {"cpu": ("CPU", 1), GPU: ("GPU", 1), "memory": ("memory_mb", 1 << 20)}


def report_on(nodes: Sequence[Manifest], services: Sequence[KServeReplicas]) -> ClusterReport:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    sizes: dict[str, dict[str, float]] = {}
    total, used = Counter[str](), Counter[str]()
    for node in nodes:
        kind = node["metadata"].get("labels", {}).get(_TYPE_LABEL, "node")
        sizes[kind] = _allocatable(node)
        counts[kind][_health(node)] += 1
        total.update(sizes[kind] if is_ready(node) else {})
    demand = []
    for service in services:
        each = demand_of(service.spec.resources)
        if stuck := sum(bool(unschedulable(pod)) for pod in service.pods):
            demand.append(Demand(resources=each, count=stuck))
        used.update({name: amount * (len(service.pods) - stuck) for name, amount in each.items()})
    return ClusterReport(
        runtime="kserve",
        nodes=tuple(NodeGroup(node_type=k, resources=sizes[k], **counts[k]) for k in sorted(sizes)),
        resources=tuple(ResourceUse(name=n, used=used[n], total=total[n]) for n in sorted(total)),
        demand=tuple(demand),
        models=tuple(service.report() for service in services),
    )


def _allocatable(node: Manifest) -> dict[str, float]:
    given = node.get("status", {}).get("allocatable", {})
    return {
        name: round(float(amount) / unit, 3)
        for key, (name, unit) in _UNITS.items()
        if (amount := parse_quantity(given.get(key)))
    }


def _health(node: Manifest) -> str:
    """A node that has stopped reporting is `Unknown`; one that is not ready yet is `False`."""
    status = condition(node, "Ready").get("status", "False")
    return {"True": "healthy", "False": "pending"}.get(status, "failed")
