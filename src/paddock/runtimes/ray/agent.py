"""The server's one actor, on the head node. It lives as long as the server's connection."""

import asyncio
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from paddock.runtimes.ray.applications import Applications
from paddock.runtimes.ray.messages import Announcement, ClusterView
from paddock.runtimes.ray.nodes import find_node_types, view_cluster
from paddock.runtimes.ray.relay import FarEnd
from paddock.runtimes.ray.stages import Message, Stages

_LOOK_SECONDS = 60


class Agent:
    """It keeps nothing that a restart would miss: Serve has the applications."""

    def __init__(self, prefix: str, own_cluster: bool) -> None:
        self._node_types = find_node_types()
        self._parts = {
            "applications": Applications(prefix, own_cluster=own_cluster),
            "stages": Stages(),
            "relay": FarEnd(),
            "agent": self,
        }

    async def call(self, part: str, method: str, *arguments: Any) -> Any:
        answer = getattr(self._parts[part], method)(*arguments)
        return await answer if asyncio.iscoroutine(answer) else answer

    async def announce(self, application: str, replica: str, said: Announcement) -> None:
        await self.call("applications", "hear", application, replica, said)

    async def post(self, stage: str, message: Message) -> None:
        await self.call("stages", "post", stage, message)

    async def cluster(self) -> ClusterView:
        return await asyncio.to_thread(view_cluster, self._node_types)

    async def who_sees(self, file: str) -> dict[str, bool]:
        """For each worker node that answers, whether it has this file."""
        look = ray.remote(_exists)
        looks = {
            f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})": look.options(
                num_cpus=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            ).remote(file)
            for node in await asyncio.to_thread(ray.nodes)
            if node["Alive"] and node["Resources"].get("CPU")
        }
        waits = (asyncio.wait_for(each, _LOOK_SECONDS) for each in looks.values())
        answers = await asyncio.gather(*waits, return_exceptions=True)
        return {n: seen for n, seen in zip(looks, answers, strict=True) if isinstance(seen, bool)}


def _exists(file: str) -> bool:
    return Path(file).exists()
