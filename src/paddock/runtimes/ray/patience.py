"""Decides between waiting for a node and giving up, and says what is being waited for."""

import time
from collections.abc import Mapping

from paddock.runtimes.demand import cannot_be_met, fits
from paddock.runtimes.ray.messages import ClusterView
from paddock.spec.cluster import describe_resources

REFUSAL_SECONDS = 20.0  # a few of the autoscaler's rounds


class Patience:
    """For one demand."""

    def __init__(self, demand: Mapping[str, float]) -> None:
        self._demand = demand
        self._refused_since: float | None = None

    def check(self, cluster: ClusterView) -> None:
        """Raise if no node and no node type can ever meet the demand."""
        if any(fits(self._demand, group.resources) for group in cluster.groups):
            return
        # Where the node types are hidden from us, the autoscaler's own verdict must do.
        refused = self._demand in cluster.refused and not any(g.pending for g in cluster.groups)
        now = time.monotonic()
        self._refused_since = (self._refused_since or now) if refused else None
        if cluster.groups_are_complete or now - (self._refused_since or now) >= REFUSAL_SECONDS:
            raise cannot_be_met(self._demand, cluster.groups)

    def explain(self, cluster: ClusterView) -> str:
        needs = describe_resources(self._demand)
        if coming := [group for group in cluster.groups if group.pending]:
            nodes = ", ".join(f"{group.pending} {group.node_type}" for group in coming)
            return f"Waiting for a node with {needs}; starting now: {nodes}"
        if any(fits(self._demand, free) for free in cluster.free):
            return "Waiting for Ray to start a process"
        return f"Waiting for a node with {needs} free"
