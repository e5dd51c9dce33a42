"""The `Runtime` of a Ray cluster: it starts, adopts, follows and deletes Serve applications.

An application is named `paddock-OWNER-KEY-FINGERPRINT-NONCE`. An update is a new application,
because Serve's own rolling update stops replicas before their successors are warm.
"""

import asyncio
import secrets
import tempfile
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.store import open_store
from paddock.errors import ConfigurationError, PaddockError, UnavailableError
from paddock.installation import version
from paddock.runtimes.cluster import ClusterIdentity, store_variables
from paddock.runtimes.loading import NODE_FOLDER, REPLICA_VARIABLES
from paddock.runtimes.manifests import to_yaml
from paddock.runtimes.placement import demand_of, fits, sized_for_a_cluster
from paddock.runtimes.protocol import Plain, Post, ReportWait, Runtime, on_change, unheard
from paddock.runtimes.ray.connection import RayConnection
from paddock.runtimes.ray.messages import DEPLOYMENT, ApplicationView, ray_options
from paddock.runtimes.ray.replicas import ServeReplicas
from paddock.runtimes.ray.scaling import REFUSAL_SECONDS, NodeWait
from paddock.runtimes.replicas import DRAIN_SECONDS
from paddock.spec.cluster import ClusterReport, RuntimeOptions
from paddock.spec.deployment import Resources
from paddock.spec.service import ServiceSpec
from paddock.telemetry import get_logger

POLL_SECONDS = 0.5
_WAITING_SECONDS = 2.0  # how often a stage that has no node yet looks at why
_DELETE_SECONDS = 30.0
_UNSHOWN = {"resources", "private", "least_bytes"}

log = get_logger(__name__)


class RayTiming(NamedTuple):
    orphan_seconds: float = 900.0  # how long replicas wait for their server to come back
    refusal_seconds: float = REFUSAL_SECONDS
    direct_seconds: float = 3.0  # to learn whether a replica's port can be reached with no relay


class RayRuntime(Runtime):
    def __init__(self, options: RuntimeOptions, timing: RayTiming | None = None) -> None:
        self.node_folder = NODE_FOLDER if options.ray_address else options.home
        self._options = options
        self._timing = timing or RayTiming()
        self._held: dict[str, ServeReplicas] = {}
        self._seen: set[str] = set()  # every application that this run has used or deleted
        self._cleanup = AsyncExitStack()

    async def start(self) -> None:
        async with AsyncExitStack() as stack:
            self._identity = ClusterIdentity(self._options.home)
            stack.callback(self._identity.release)
            self._ray = RayConnection(self._options.ray_address, self._identity.owner)
            stack.push_async_callback(self._ray.close)
            await self._ray.open()
            if self._options.ray_address:
                await self._check_store_is_shared(self._options.store)
            stack.push_async_callback(self._let_go)
            stack.callback(asyncio.create_task(self._keep_following()).cancel)
            if self._ray.is_remote:  # on a node, Ray ends the process that loses its head
                stack.callback(asyncio.create_task(self._ray.keep_open(self._note_outage)).cancel)
            self._cleanup = stack.pop_all()

    def describe(self, spec: ServiceSpec) -> str:
        spec = sized_for_a_cluster(spec)
        fields = spec.model_dump(mode="json", exclude=_UNSHOWN, exclude_none=True)
        serve = {"route_prefix": None, "deployment": self._serve_options(spec)}
        return to_yaml({"runtime": "ray", **serve, **fields})

    async def deploy(self, spec: ServiceSpec, waiting: ReportWait = unheard) -> ServeReplicas:
        key, spec, hang_seconds = spec.key, sized_for_a_cluster(spec), self._options.hang_seconds
        node_wait = await self._begin_waiting(spec.resources)
        fingerprint = self._identity.fingerprint(spec, hang_seconds, version())
        stem = f"{self._ray.agent_name}-{key}-{fingerprint}-"
        left = await self._left_over()
        adopted = next((n for n, app in left.items() if n.startswith(stem) and not app.error), None)
        name = adopted or stem + secrets.token_hex(2)
        target = max(spec.autoscaling.first, (left[name].target or 0) if adopted else 0)
        self._seen.add(name)
        replicas = self._held[name] = ServeReplicas(
            spec,
            self._identity.secret(name),
            partial(self._delete, name),
            self._ray,
            min(target, spec.autoscaling.most),
            hang_seconds,
            self._timing.direct_seconds,
        )
        try:
            # Nothing serves from the model's other leftovers, and they may hold the only GPU.
            await self._delete(*(n for n in left if n != name and self._key_of(n) == key))
            if adopted:
                waiting("Adopting the replicas that were left running")
            else:
                await self._create(name, spec)
            await self._wait_until_ready(replicas, node_wait, on_change(waiting))
        except BaseException as error:
            stopping = adopted and isinstance(error, asyncio.CancelledError)
            await asyncio.shield(replicas.let_go() if stopping else replicas.close())
            if stopping:  # it served before this call, so it stays for the next
                self._seen.discard(name)
                del self._held[name]
            raise
        return replicas

    async def prune(self, keep: Collection[str]) -> None:
        await self._delete(*(n for n in await self._left_over() if self._key_of(n) not in keep))

    async def has_room(self, resources: Resources) -> bool:
        return any(fits(demand_of(resources), free) for free in (await self._ray.cluster()).free)

    async def report(self) -> ClusterReport:
        cluster = await self._ray.cluster()
        return ClusterReport(
            runtime="ray",
            nodes=cluster.groups,
            resources=cluster.resources,
            demand=cluster.demand,
            models=tuple(replicas.report() for replicas in self._held.values()),
        )

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def _run(self, call: Plain, post: Post, waiting: ReportWait, needs: Resources) -> Plain:
        ray, stage, waiting = self._ray, secrets.token_hex(8), on_change(waiting)
        node_wait, placed = await self._begin_waiting(needs), False
        try:
            await ray.call("stages", "submit", stage, call, store_variables(), needs)
            while True:
                for message in await ray.call("stages", "receive", stage, _WAITING_SECONDS):
                    if "result" in message:
                        return dict(message["result"])
                    if "error" in message:
                        raise PaddockError.from_wire(message["error"])
                    if "progress" in message:
                        post(message["progress"])
                    elif placed:
                        waiting(f"The node was lost; starting again on {message['node']}")
                    placed = True
                if not placed:
                    node_wait.check(cluster := await ray.cluster())
                    waiting(node_wait.explain(cluster))
        finally:
            with suppress(UnavailableError):
                await asyncio.shield(ray.call("stages", "end", stage))

    async def _let_go(self) -> None:
        held, self._held = self._held, {}
        await asyncio.gather(*(replicas.let_go() for replicas in held.values()))
        if held and self._options.ray_address:
            minutes = self._timing.orphan_seconds / 60
            log.info(f"replicas stay on Ray for {minutes:g} minutes, for a restart")

    async def _check_store_is_shared(self, url: str) -> None:
        """Finds out at start-up whether the workers can reach a store that is a folder."""
        if not isinstance(store := open_store(url, NODE_FOLDER), FolderStore):
            return
        store.prepare()
        with tempfile.NamedTemporaryFile(prefix=".paddock-probe-", dir=store.root) as probe:
            sees: dict[str, bool] = await self._ray.call("agent", "who_sees", probe.name)
        remedy = "Mount it at that path on every node, or use --artifact-url s3://BUCKET."
        if blind := [node for node, seen in sees.items() if not seen]:
            raise ConfigurationError(
                f"The artifact store is the folder {url}, which {len(blind)} of Ray's {len(sees)} "
                f"worker nodes cannot see, such as {blind[0]}. {remedy}"
            )
        if not sees:
            log.warning(
                f"The artifact store is the folder {url}, and no worker node is up to show that "
                f"it can see it. {remedy}"
            )

    async def _begin_waiting(self, resources: Resources) -> NodeWait:
        """It raises at once if no node can ever have these."""
        node_wait = NodeWait(demand_of(resources), self._timing.refusal_seconds)
        node_wait.check(await self._ray.cluster())
        return node_wait

    def _serve_options(self, spec: ServiceSpec) -> dict[str, Any]:
        environment = {"runtime_env": {"env_vars": dict(REPLICA_VARIABLES)}}
        return {
            "name": DEPLOYMENT,
            "num_replicas": spec.autoscaling.first,
            "ray_actor_options": ray_options(spec.resources) | environment,
            "graceful_shutdown_wait_loop_s": 0.1,
            "graceful_shutdown_timeout_s": DRAIN_SECONDS,
            "health_check_period_s": 2,
            "health_check_timeout_s": self._options.hang_seconds,
            "max_constructor_retry_count": 3,
        }

    async def _create(self, name: str, spec: ServiceSpec) -> None:
        order = {
            "spec": spec.model_dump(mode="json") | {"replica": spec.replica.dump_with_secrets()},
            "secret": self._identity.secret(name),
            "agent": self._ray.agent_name,
            "node_folder": str(self.node_folder),
            "hang_seconds": self._options.hang_seconds,
            "orphan_seconds": self._timing.orphan_seconds,
        }
        await self._ray.call("applications", "deploy", name, self._serve_options(spec), order)

    async def _wait_until_ready(
        self, replicas: ServeReplicas, node_wait: NodeWait, waiting: ReportWait
    ) -> None:
        """Until one answers and none is loading. Those that wait for a node may come later."""
        while True:
            self._ray.check_connected()
            if error := replicas.view.error:
                raise PaddockError.from_wire(error)
            known = replicas.view.replicas.values()
            placed = [each for each in known if each.node and each.state != "stopping"]
            if 0 < replicas.replica_count >= len(placed):
                return
            if not placed:
                node_wait.check(await self._ray.cluster())
            if replicas.obstacle:
                waiting(replicas.obstacle)
            await asyncio.sleep(POLL_SECONDS / 5)

    async def _delete(self, *names: str) -> None:
        """It waits for the resources to be free, but not for ever: Serve will finish alone."""
        self._seen.update(names)
        for name in names:
            self._held.pop(name, None)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DELETE_SECONDS):
                    for name in names:
                        await self._ray.call("applications", "delete", name)
                    while names and (await self._ray.applications()).keys() & set(names):
                        await asyncio.sleep(POLL_SECONDS / 2)
        except UnavailableError as error:
            self._seen.difference_update(names)
            log.warning("could not delete replicas", applications=names, cause=error.message)

    def _note_outage(self, cause: str) -> None:
        """Replicas that can be reached go on serving. A model that has none is not ready."""
        for replicas in self._held.values():
            replicas.note_failure(cause)

    async def _keep_following(self) -> None:
        complain = on_change(lambda cause: log.warning("cannot follow replicas", cause=cause))
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                views = await self._ray.applications() if self._held else {}
                for name, replicas in list(self._held.items()):
                    if not replicas.closed:
                        await self._follow(name, replicas, views.get(name))
            except UnavailableError as error:  # the replicas go on answering meanwhile
                complain(error.message)

    async def _follow(
        self, name: str, replicas: ServeReplicas, view: ApplicationView | None
    ) -> None:
        if view is not None:
            replicas.follow(view)
            replicas.rescale()
            if view.target not in (None, replicas.target) and not view.deleting:
                await self._ray.call("applications", "scale", name, replicas.target)
            replicas.obstacle = await replicas.find_obstacle()
        elif replicas.info is not None:
            log.error("application was deleted by someone else", model=replicas.name)
            replicas.follow(ApplicationView(replicas={}))
            await self._create(name, replicas.spec)

    async def _left_over(self) -> dict[str, ApplicationView]:
        views = await self._ray.applications()
        return {n: view for n, view in views.items() if n not in self._seen and not view.deleting}

    def _key_of(self, application: str) -> str:
        return application.removeprefix(f"{self._ray.agent_name}-").rsplit("-", 2)[0]
