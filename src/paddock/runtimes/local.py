"""The `Runtime` of one machine: every replica and every job is a child process."""

import asyncio

from paddock.runtimes.child import Child
from paddock.runtimes.local_replica import LocalReplica
from paddock.runtimes.protocol import Job, Order, Result, Service
from paddock.runtimes.supervisor import Supervisor
from paddock.spec.deployment import ReplicaSpec
from paddock.spec.preparation import Progress, ReportProgress


class LocalRuntime:
    def __init__(self, *, hang_seconds: float = 60.0) -> None:
        self._hang_seconds = hang_seconds
        self._services: list[Service] = []

    async def deploy(self, spec: ReplicaSpec) -> Service:
        service = Supervisor(spec, await LocalReplica.start(spec), self._hang_seconds)
        self._services.append(service)
        return service

    async def run_job(
        self, job: Job[Order, Result], order: Order, progress: ReportProgress
    ) -> Result:
        call = {
            "function": job.function,
            "takes": f"{job.takes.__module__}:{job.takes.__qualname__}",
            "argument": order.model_dump(mode="json"),
        }
        label = f"job {job.function.partition(':')[2]}"
        child = await Child.start(label, "paddock.runtimes.job_main", call, {})
        try:
            while "progress" in (message := await child.receive()):
                progress(Progress.model_validate(message["progress"]))
            return job.returns.model_validate(message["result"])
        finally:
            await child.stop()

    async def close(self) -> None:
        services, self._services = self._services, []
        await asyncio.gather(*(service.close() for service in services))
