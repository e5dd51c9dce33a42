"""The replicas of one model, as the server sees them: which can answer, and which should."""

import asyncio
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from paddock.concurrency import Activity, call_off
from paddock.errors import UnavailableError
from paddock.replica.client import ReplicaClient
from paddock.spec.cluster import ModelReplicas, ReplicaReport
from paddock.spec.deployment import BackendStatus, Load, ModelInfo
from paddock.spec.service import ServiceSpec

REPLICA_WAIT_SECONDS = 900.0  # a node may have to boot and fetch the weights
DRAIN_SECONDS = 3600  # past the longest answer that anyone would wait for
REMEMBERED_KEYS = 50_000


class Router:
    """Picks a request's replica: the one that has its prefix, unless that one is overloaded."""

    def __init__(self, target_ongoing: float) -> None:
        self._target_ongoing = target_ongoing
        self._homes: OrderedDict[int, str] = OrderedDict()
        self._newcomers = 0

    def choose(self, key: int, ongoing: Mapping[str, int]) -> str:
        """`ongoing` counts the requests of each replica that can take one."""
        home, least = self._homes.pop(key, ""), min(ongoing.values())
        # Moving costs a whole prefill, so it takes a replica that is busy and well above another.
        if home not in ongoing or ongoing[home] >= max(self._target_ongoing, 1.5 * least + 2):
            quietest = [name for name, count in ongoing.items() if count == least]
            home = quietest[self._newcomers % len(quietest)]
            self._newcomers += 1
        self._homes[key] = home
        if len(self._homes) > REMEMBERED_KEYS:
            self._homes.popitem(last=False)
        return home


@dataclass
class Member:
    client: ReplicaClient
    accepting: bool = True
    requests: Activity = field(default_factory=Activity)


class ReplicaSet(ABC):
    """Each runtime's subclass keeps the members up to date, and scales them, until `close`."""

    def __init__(self, spec: ServiceSpec) -> None:
        self.spec = spec
        self.submissions = [spec.name]  # those that it serves, oldest first
        self.members: dict[str, Member] = {}
        self.requests = Activity()  # those that wait for a replica included
        self.refusals = 0  # by admission. They are load too, which no replica would see
        self.restarts = 0
        self.on_crash: Callable[[str, str], None] = lambda id, cause: None
        self.closed = False
        self.info: ModelInfo | None = None  # None until a replica has answered
        self.obstacle: str | None = None  # why a replica that is wanted is not there yet
        self._failure: str | None = None
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._router = Router(spec.autoscaling.target_ongoing_requests)
        self._changed = asyncio.Event()

    @property
    def name(self) -> str:
        return self.submissions[0] if self.submissions else self.spec.name

    def note_crash(self, cause: str) -> None:
        for id in self.submissions:
            self.on_crash(id, cause)

    @property
    def available(self) -> bool:
        """False while requests would raise `UnavailableError`. At zero replicas they wait."""
        return not self.closed and (self.replica_count > 0 or self._failure is None)

    @property
    def replica_count(self) -> int:
        """How many answer now."""
        return len(self._accepting())

    @property
    def latest_status(self) -> BackendStatus:
        """What the replicas last reported. It never waits, and never wakes a model."""
        if self.info is None:
            raise UnavailableError(f"No replica of {self.name} has answered yet.")
        loads = [member.client.latest_status.load for member in self.members.values()]
        totals = {name: sum(getattr(load, name) for load in loads) for name in Load.model_fields}
        totals["step_seconds"] = max((load.step_seconds for load in loads), default=0.0)
        return BackendStatus(info=self.info, load=Load(**totals))

    def report(self) -> ModelReplicas:
        target, replicas = self._describe()
        return ModelReplicas(
            name=self.name,
            shared_with=tuple(self.submissions[1:]),
            target=target,
            min_replicas=self.spec.autoscaling.min_replicas,
            max_replicas=self.spec.autoscaling.most,
            replicas=tuple(replicas),
            waiting_for=self.obstacle,
        )

    async def choose(self, opening: Hashable) -> Member:
        """The replica for a request that begins so. With none, it waits for one."""
        if not self._accepting():
            await self._wait_for_a_replica()
        return self.members[self._router.choose(hash(opening), self._accepting())]

    def add(self, replica: str, client: ReplicaClient) -> None:
        """Call it whenever the replica has answered a status request and may take work."""
        self.members.setdefault(replica, Member(client)).accepting = True
        self.info = client.latest_status.info
        self._changed.set()

    def set_aside(self, member: Member) -> None:
        """It keeps the requests that it has, and gets no new ones until it is added again."""
        member.accepting = False

    def remove(self, replica: str) -> None:
        """Its calls end now, since a lost node closes no connection."""
        if member := self.members.pop(replica, None):
            member.client.hang_up()

    def note_failure(self, failure: str | None) -> None:
        """While there is one, a request that finds no replica is refused with these words."""
        self._failure = failure
        self._changed.set()

    async def close(self) -> None:
        self.closed = True
        self._changed.set()
        for replica in list(self.members):
            self.remove(replica)
        await call_off(*self._watchers.values())

    @abstractmethod
    def _describe(self) -> tuple[int, list[ReplicaReport]]:
        """How many replicas there should be, and those that there are."""

    def _accepting(self) -> dict[str, int]:
        return {name: each.requests.count for name, each in self.members.items() if each.accepting}

    async def _wait_for_a_replica(self) -> None:
        try:
            async with asyncio.timeout(REPLICA_WAIT_SECONDS):
                while not self._accepting():
                    if self.closed:
                        raise UnavailableError(f"The replicas of {self.name} have stopped.")
                    if self._failure:
                        raise UnavailableError(self._failure)
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise UnavailableError(
                f"{self.name} has had no replica for {REPLICA_WAIT_SECONDS:g} s. "
                f"{self.obstacle or 'See `paddock cluster`'}."
            ) from None
