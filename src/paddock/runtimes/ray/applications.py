"""One server's applications on Ray Serve, each touched by its name alone. It runs in the agent."""

import asyncio
import socket
from collections import defaultdict
from typing import Any

from ray import serve
from ray.serve._private.common import DeploymentID
from ray.serve.context import _get_global_client

from paddock.errors import PaddockError
from paddock.runtimes.ray.messages import DEPLOYMENT, Announcement, ApplicationView, ReplicaView
from paddock.runtimes.ray.replica import ServeReplica

_SERVE_PORT = 8000
_STATES = {"RUNNING": "running", "PENDING_MIGRATION": "running", "STOPPING": "stopping"}


class Applications:
    def __init__(self, prefix: str, *, own_cluster: bool) -> None:
        self._prefix = prefix
        self._said: defaultdict[str, dict[str, Announcement]] = defaultdict(dict)
        self._errors: dict[str, dict[str, Any] | None] = {}
        if _get_global_client(raise_if_no_controller_running=False) is None:
            # We need no proxy, but whoever deploys here next will, and only the first can ask.
            serve.start(proxy_location="Disabled" if own_cluster or _port_is_taken() else None)
        client: Any = _get_global_client()
        self._controller = client._controller

    async def deploy(self, name: str, options: dict[str, Any], order: dict[str, Any]) -> None:
        application = serve.deployment(ServeReplica).options(**options).bind(order)
        target = serve.RunTarget(application, name, route_prefix=None, external_scaler_enabled=True)
        await asyncio.to_thread(serve.run_many, [target], wait_for_applications_running=False)

    async def scale(self, name: str, replicas: int) -> None:
        self._errors.pop(name, None)  # or a model at zero would be refused for an old failure
        deployment = DeploymentID(DEPLOYMENT, name)
        await self._controller.update_deployment_replicas.remote(deployment, replicas)

    async def delete(self, name: str) -> None:
        await asyncio.to_thread(serve.delete, name, _blocking=False)

    def hear(self, name: str, replica: str, said: Announcement) -> None:
        if said != self._said[name].get(replica) and not said.doing:
            self._errors[name] = said.error  # kept, since Serve soon forgets a failed replica
        self._said[name][replica] = said

    async def view(self) -> dict[str, ApplicationView]:
        details = await self._controller.get_serve_instance_details.remote()
        ours = {n: a for n, a in details["applications"].items() if n.startswith(self._prefix)}
        for name in self._said.keys() - ours.keys():
            del self._said[name]
            self._errors.pop(name, None)
        return {name: self._view(name, application) for name, application in ours.items()}

    def _view(self, name: str, application: dict[str, Any]) -> ApplicationView:
        deployment = application["deployments"].get(DEPLOYMENT, {})
        replicas = {
            replica["replica_id"]: ReplicaView(
                state=_STATES.get(replica["state"], "starting"),
                node=replica.get("node_ip"),
                said=self._said[name].get(replica["replica_id"]),
            )
            for replica in deployment.get("replicas", ())
        }
        self._said[name] = {key: view.said for key, view in replicas.items() if view.said}
        error = self._errors.get(name)
        if error is None and application["status"] == "DEPLOY_FAILED":
            lines = (deployment.get("message") or application["message"]).strip().splitlines()
            error = PaddockError(
                f"Ray could not start a replica: {''.join(lines[-1:])[:500]} Check the node's "
                "memory, and that every node has this version of Paddock."
            ).to_wire()
        return ApplicationView(
            target=deployment.get("target_num_replicas"),
            deleting=application["status"] == "DELETING",
            replicas=replicas,
            error=error,
        )


def _port_is_taken() -> bool:
    """By Paddock itself, most likely, when it runs on the head node."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", _SERVE_PORT))
        except OSError:
            return True
    return False
