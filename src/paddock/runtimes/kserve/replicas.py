"""The server's side of one InferenceService. KServe scales its pods and balances among them."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Literal

from paddock.errors import ConfigurationError, PaddockError, UnavailableError
from paddock.replica.over_http import HttpReplicaClient
from paddock.runtimes.demand import REMEDY, demand_of
from paddock.runtimes.kserve import diagnosis
from paddock.runtimes.kserve.api import Kubernetes
from paddock.runtimes.manifests.inference_service import REQUEST_SECONDS
from paddock.runtimes.manifests.pods import Manifest
from paddock.runtimes.pool import Member, Pool
from paddock.runtimes.protocol import ReportWait
from paddock.spec.cluster import ModelReplicas, ReplicaReport, describe_resources
from paddock.spec.deployment import BackendStatus
from paddock.spec.service import ServiceSpec

POLL_SECONDS = 2.0
UNSCHEDULABLE_SECONDS = 90.0  # for a node autoscaler to take an interest
_POD_LABEL = "serving.kserve.io/inferenceservice"
_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated")  # Cluster Autoscaler's, and Karpenter's


class KServeReplicas(Pool):
    """A pool whose one member is the service's URL."""

    def __init__(
        self,
        name: str,
        spec: ServiceSpec,
        api: Kubernetes,
        secret: str,
        delete: Callable[[], Awaitable[None]],
        earlier_pods: Collection[str],
    ) -> None:
        super().__init__(spec.name, spec.autoscaling.target_ongoing_requests)
        self.pods: list[Manifest] = []
        self.spec = spec
        self._service_name = name
        self._api = api
        self._secret = secret
        self._delete = delete
        self._earlier_pods = earlier_pods
        self._service: Manifest = {}
        self._following: asyncio.Task[None] | None = None

    @property
    def available(self) -> bool:
        return not self.closed and (self.replica_count > 0 or diagnosis.is_ready(self._service))

    @property
    def replica_count(self) -> int:
        return sum(_state(pod) == "running" for pod in self.pods)

    @property
    def restarts(self) -> int:
        return sum(each.get("restartCount", 0) for each in diagnosis.containers(self.pods))

    def count_refusal(self) -> None:
        """KServe's autoscaler sees only what reaches it."""

    def report(self) -> ModelReplicas:
        replicas = [
            ReplicaReport(state=_state(p), node=p["spec"].get("nodeName")) for p in self.pods
        ]
        return ModelReplicas(
            name=self.spec.name,
            target=sum(replica.state != "stopping" for replica in replicas),
            min_replicas=self.spec.autoscaling.min_replicas,
            max_replicas=self.spec.autoscaling.most,
            replicas=tuple(replicas),
            waiting_for=self.obstacle,
        )

    async def status(self) -> BackendStatus:
        """Any request would wake a service at zero, so it is not asked."""
        return await super().status() if self.replica_count else self.latest_status

    async def wait_until_ready(self, waiting: ReportWait) -> None:
        deadline = time.monotonic() + UNSCHEDULABLE_SECONDS
        while True:
            await self._look()
            if diagnosis.is_ready(self._service) and await self._connect():
                await self._look()
                self._following = asyncio.create_task(self._keep_following())
                return
            if failure := diagnosis.failure(self._service, self.pods):
                raise failure
            if time.monotonic() > deadline:
                await self._refuse_if_no_node_is_coming()
            waiting(self.obstacle or "Waiting for KServe")
            await asyncio.sleep(POLL_SECONDS / 2)

    async def let_go(self) -> None:
        """Stop using the service, and leave it running."""
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])
        await super().close()

    async def close(self) -> None:
        if not self.closed:
            await self.let_go()
            await self._delete()

    def _lose(self, member: Member) -> None:
        """The URL stays good: a retry reaches another pod."""

    async def _look(self) -> None:
        services = await self._api.find("InferenceService", name=self._service_name)
        pods = await pods_of(self._api, self._service_name)
        self.pods = [pod for uid, pod in pods.items() if uid not in self._earlier_pods]
        self._service = services[0] if services else {}
        settled = diagnosis.is_ready(self._service) and self.replica_count == len(self.pods)
        self.obstacle = None if settled else diagnosis.obstacle(self._service, self.pods)
        if not services:
            self.obstacle = f"Someone deleted the InferenceService {self._service_name}"
            raise UnavailableError(f"{self.obstacle}. Redeploy the model.")

    async def _connect(self) -> bool:
        status = self._service["status"]
        inside = "KUBERNETES_SERVICE_HOST" in os.environ and status.get("address", {}).get("url")
        url = inside or status.get("url", "")
        client = HttpReplicaClient(url, self._secret, silence_seconds=REQUEST_SECONDS)
        try:
            await client.status()
        except BaseException as error:
            await client.close()
            if not isinstance(error, UnavailableError):
                raise
            self.obstacle = f"KServe says Ready, but {url} does not answer this server"
            return False
        self.add(url, client)
        return True

    async def _refuse_if_no_node_is_coming(self) -> None:
        reasons = list(map(diagnosis.unschedulable, self.pods))
        if not (reasons and all(reasons)):
            return
        events = await self._api.find("Event", about=self.pods[0]["metadata"]["name"])
        if not any(event.get("reason") in _NODE_IS_COMING for event in events):
            raise ConfigurationError(
                f"This needs a node with {describe_resources(demand_of(self.spec.resources))}, "
                f"and none is being added. The scheduler says {reasons[0]}. {REMEDY}"
            )

    async def _keep_following(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(PaddockError, TimeoutError):  # the pods go on answering meanwhile
                await self._look()
                # Asking an idle service would keep it from scaling to zero.
                if self.take_peak() or self.latest_status.load.kv_pages_in_use:
                    await asyncio.wait_for(self.status(), POLL_SECONDS)


async def pods_of(api: Kubernetes, service_name: str) -> dict[str, Manifest]:
    pods = await api.find("Pod", {_POD_LABEL: service_name})
    return {pod["metadata"]["uid"]: pod for pod in pods}


def _state(pod: Manifest) -> Literal["starting", "running", "stopping"]:
    if pod["metadata"].get("deletionTimestamp"):
        return "stopping"
    return "running" if diagnosis.is_ready(pod) else "starting"
