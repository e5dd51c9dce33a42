"""The runtime contract, on Ray."""

import pytest

from tests.runtimes.contract import *  # noqa: F403
from tests.runtimes.contract import Harness
from tests.support.ray_cluster import replica_processes

pytestmark = pytest.mark.anyio


class RayHarness(Harness):
    def running_replicas(self):
        return len(replica_processes())

    def kill_replica(self):
        (replica,) = replica_processes()
        replica.kill()


@pytest.fixture(scope="module")
async def runtime(connect):
    async with connect() as runtime:
        yield runtime


@pytest.fixture
async def harness(runtime):
    harness = RayHarness(runtime)
    yield harness
    await harness.clean_up()
