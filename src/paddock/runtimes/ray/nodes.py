"""Reads the cluster's nodes, use and unmet demand from Ray. It runs in the agent.

Ray has no public call for these, which is one reason why the `ray` extra pins its version.
"""

# mypy: disable-error-code="attr-defined, no-untyped-call, union-attr"

from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.worker import global_worker
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply, NodeStatus
from ray.core.generated.common_pb2 import NodeDeathInfo
from ruamel.yaml import YAML

from paddock.runtimes.ray.messages import ClusterView, from_ray
from paddock.spec.cluster import Demand, NodeGroup, ResourceUse, describe_resources

_HEAD = "node:__internal_head__"
_CONFIG_FLAG = "--autoscaling-config="
_ASKED_TO_LEAVE = (NodeDeathInfo.AUTOSCALER_DRAIN_IDLE, NodeDeathInfo.EXPECTED_TERMINATION)


def view_cluster(node_types: dict[str, Any] | None) -> ClusterView:
    reply = GetClusterStatusReply.FromString(global_worker.gcs_client.get_cluster_status(10))
    state, scaling = reply.cluster_resource_state, reply.autoscaling_state
    alive = [node for node in state.node_states if node.status != NodeStatus.DEAD]
    free = [from_ray(node.available_resources) for node in alive]
    total, unused = Counter[str](), Counter[str]()
    for node, its_free in zip(alive, free, strict=True):
        total.update(from_ray(node.total_resources))
        unused.update(its_free)
    return ClusterView(
        groups=_groups(state, scaling, node_types or {}),
        groups_are_complete=node_types is not None,
        resources=tuple(
            ResourceUse(name=name, used=round(amount - unused[name], 4), total=amount)
            for name, amount in sorted(total.items())
        ),
        demand=tuple(
            Demand(resources=resources, count=each.count)
            for each in state.pending_resource_requests
            if (resources := from_ray(each.request.resources_bundle))
        ),
        free=tuple(free),
        refused=tuple(from_ray(r.resources_bundle) for r in scaling.infeasible_resource_requests),
    )


def find_node_types() -> dict[str, Any] | None:
    """From the config of this head's autoscaler. None if that runs elsewhere, as in KubeRay."""
    logs = f"--logs-dir={global_worker.node.get_logs_dir_path()}"
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        if logs in command and any(part.endswith("/monitor.py") for part in command):
            paths = [p.removeprefix(_CONFIG_FLAG) for p in command if p.startswith(_CONFIG_FLAG)]
            if not paths:
                return {}
            with suppress(OSError, KeyError, psutil.Error):
                config = YAML(typ="safe").load(Path(process.cwd(), Path(paths[0]).expanduser()))
                return dict(config["available_node_types"])
    return None


def _groups(state: Any, scaling: Any, node_types: dict[str, Any]) -> tuple[NodeGroup, ...]:
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    resources = {name: from_ray(kind.get("resources", {})) for name, kind in node_types.items()}
    left = {node["NodeID"] for node in ray.nodes() if node.get("DeathReason") in _ASKED_TO_LEAVE}
    for node in state.node_states:
        name = node.ray_node_type_name or _name_for(node.total_resources)
        if node.status != NodeStatus.DEAD:
            groups[name]["healthy"] += 1
            resources[name] = from_ray(node.total_resources)
        elif node.node_id.hex() not in left:
            groups[name]["failed"] += 1
    for instance in scaling.pending_instances:
        groups[instance.ray_node_type_name]["pending"] += 1
    for request in scaling.pending_instance_requests:
        groups[request.ray_node_type_name]["pending"] += request.count
    for request in scaling.failed_instance_requests:
        groups[request.ray_node_type_name]["failed"] += request.count
    limits = {name: kind.get("max_workers") or None for name, kind in node_types.items()}
    for name, limit in limits.items():
        # A launch stays pending until its last node is up, so the first ones would count twice.
        room = max(limit - groups[name]["healthy"], 0) if limit else groups[name]["pending"]
        groups[name]["pending"] = min(groups[name]["pending"], room)
    return tuple(
        NodeGroup(
            node_type=name,
            resources=resources.get(name, {}),
            max_nodes=limits.get(name),
            **groups[name],
        )
        for name in sorted(groups)
    )


def _name_for(resources: Any) -> str:
    """A node that was started by hand has no type."""
    if _HEAD in resources:
        return "head"
    shape = {name: amount for name, amount in from_ray(resources).items() if name != "memory_mb"}
    return f"worker of {describe_resources(shape)}" if shape else "worker"
