"""The server's side of one InferenceService. KServe scales its pods and balances among them."""

import asyncio
import os
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Literal, NamedTuple

from paddock.errors import ConfigurationError, PaddockError, UnavailableError
from paddock.replica.client import ReplicaClient
from paddock.runtimes.cluster import ClusterReplicas, Delete
from paddock.runtimes.kserve.api import Kubernetes
from paddock.runtimes.kserve.manifest import ARRIVAL_SECONDS, REQUEST_SECONDS
from paddock.runtimes.kserve.status import (
    failure,
    is_ready,
    new_restarts,
    obstacle,
    snag,
    unschedulable,
)
from paddock.runtimes.manifests import Manifest
from paddock.runtimes.placement import REMEDY, demand_of
from paddock.runtimes.protocol import ReportWait
from paddock.runtimes.replicas import Member
from paddock.spec.cluster import ReplicaReport, describe_resources
from paddock.spec.service import ServiceSpec, load_seconds

_POD_LABEL = "serving.kserve.io/inferenceservice"
_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated")  # Cluster Autoscaler's, and Karpenter's


class KServeTiming(NamedTuple):
    poll_seconds: float = 2.0
    snag_seconds: float = 90.0  # for one to pass, or for a node autoscaler to take an interest
    arrival_seconds: float = ARRIVAL_SECONDS


class KServeReplicas(ClusterReplicas):
    """Its one member is the service's URL. KServe's autoscaler sees only what reaches that."""

    def __init__(
        self,
        spec: ServiceSpec,
        secret: str,
        delete: Delete,
        name: str,
        api: Kubernetes,
        earlier_pods: Collection[str],
        timing: KServeTiming,
    ) -> None:
        super().__init__(spec, secret, delete)
        self.pods: list[Manifest] = []
        self._service_name = name
        self._api = api
        self._earlier_pods = earlier_pods
        self._timing = timing
        self._service: Manifest = {}

    @property
    def available(self) -> bool:
        return not self.closed and (self.replica_count > 0 or is_ready(self._service))

    @property
    def replica_count(self) -> int:
        return sum(_state(pod) == "running" for pod in self.pods)

    def set_aside(self, member: Member) -> None:
        """The URL stays good: a retry reaches another pod."""

    async def wait_until_ready(self, waiting: ReportWait) -> None:
        allowed = self._timing.arrival_seconds + load_seconds(self.spec.least_bytes)
        began = clear_at = time.monotonic()
        while True:
            await self._look()
            if is_ready(self._service) and (client := await self._connect()):
                await self._look()
                self._watchers["service"] = asyncio.create_task(self._keep_following(client))
                return
            if error := failure(self._service, self.pods):
                raise error
            if not (hindrance := await self._find_snag()):
                clear_at = time.monotonic()
            elif time.monotonic() - clear_at > self._timing.snag_seconds:
                raise ConfigurationError(hindrance)
            waiting(reason := self.obstacle or "Waiting for KServe")
            if time.monotonic() - began > allowed:
                raise ConfigurationError(
                    f"No pod was ready within {allowed:g} s. {reason}. See `kubectl describe "
                    f"inferenceservice {self._service_name}`."
                )
            await asyncio.sleep(self._timing.poll_seconds / 2)

    def _describe(self) -> tuple[int, list[ReplicaReport]]:
        pods = [ReplicaReport(state=_state(p), node=p["spec"].get("nodeName")) for p in self.pods]
        return sum(pod.state != "stopping" for pod in pods), pods

    async def _look(self) -> None:
        services = await self._api.find("InferenceService", name=self._service_name)
        pods = await pods_of(self._api, self._service_name)
        before = self.pods
        self.pods = [pod for uid, pod in pods.items() if uid not in self._earlier_pods]
        if more := new_restarts(before, self.pods):
            self.restarts += more
            self.note_crash("ended, and Kubernetes restarted its container")
        self._service = services[0] if services else {}
        settled = is_ready(self._service) and self.replica_count == len(self.pods)
        self.obstacle = None if settled else obstacle(self._service, self.pods)
        if not services:
            self.obstacle = f"Someone deleted the InferenceService {self._service_name}"
            raise UnavailableError(f"{self.obstacle}. Redeploy the model.")

    async def _connect(self) -> ReplicaClient | None:
        status = self._service["status"]
        inside = "KUBERNETES_SERVICE_HOST" in os.environ and status.get("address", {}).get("url")
        url = inside or status.get("url", "")
        client = ReplicaClient(url, self._secret, silence_seconds=REQUEST_SECONDS)
        try:
            await client.status()
        except UnavailableError:
            self.obstacle = f"KServe says Ready, but {url} does not answer this server"
            return None
        self.add(url, client)
        return client

    async def _find_snag(self) -> str | None:
        reasons = list(map(unschedulable, self.pods))
        if reasons and all(reasons) and not await self._has_event(self.pods[0], *_NODE_IS_COMING):
            return (
                f"This needs a node with {describe_resources(demand_of(self.spec.resources))}, "
                f"and none is being added. The scheduler says {reasons[0]}. {REMEDY}"
            )
        if not self.pods and await self._has_event(self._service, "ServerlessModeRejected"):
            return (
                "KServe's Knative mode needs Knative, which the cluster lacks. Install it, or use "
                "--kserve-mode standard, in which no model scales to zero."
            )
        return snag(self._service, self.pods)

    async def _has_event(self, item: Manifest, *reasons: str) -> bool:
        events = await self._api.find("Event", about=item["metadata"]["uid"])
        return any(event.get("reason") in reasons for event in events)

    async def _keep_following(self, client: ReplicaClient) -> None:
        while True:
            await asyncio.sleep(self._timing.poll_seconds)
            with suppress(PaddockError, TimeoutError):  # the pods go on answering meanwhile
                await self._look()
                # Asking an idle service would keep it from scaling to zero, or wake it from there.
                is_busy = self.requests.take_peak() or self.latest_status.load.kv_pages_in_use
                if is_busy and self.replica_count:
                    async with asyncio.timeout(self._timing.poll_seconds):
                        await client.status()


async def pods_of(api: Kubernetes, service_name: str) -> dict[str, Manifest]:
    pods = await api.find("Pod", {_POD_LABEL: service_name})
    return {pod["metadata"]["uid"]: pod for pod in pods}


def _state(pod: Manifest) -> Literal["starting", "running", "stopping"]:
    if pod["metadata"].get("deletionTimestamp"):
        return "stopping"
    return "running" if is_ready(pod) else "starting"
