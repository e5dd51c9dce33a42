"""The stages in order: from a model's name to a service that has proved itself."""

from dataclasses import dataclass
from typing import Protocol

from paddock.jobs.deploy import deploy
from paddock.jobs.home import Home
from paddock.jobs.prepare import PreparedModel, Recipe, prepare
from paddock.jobs.stress_check import StressReport, Workload, stress_check
from paddock.runtimes.protocol import Runtime, Service
from paddock.spec.deployment import EngineOptions, ModelInfo, ReplicaSpec
from paddock.spec.preparation import Progress


class StageObserver(Protocol):
    def preparing(self, model: str) -> None: ...

    def progress(self, progress: Progress) -> None: ...

    def prepared(self, model: PreparedModel) -> None: ...

    def deployed(self, name: str, info: ModelInfo) -> None: ...

    def stress_checked(self, report: StressReport) -> None: ...


@dataclass(frozen=True)
class Pipeline:
    runtime: Runtime
    home: Home
    engine: EngineOptions
    stress_requests: int
    observer: StageObserver

    async def bring_up(self, name: str, recipe: Recipe) -> Service:
        """Failure or cancellation leaves no replica and no partial file."""
        observer = self.observer
        observer.preparing(recipe.model)
        try:
            prepared = await prepare(self.runtime, recipe, self.home.folder, observer.progress)
        finally:
            self.home.clear_partial_files()
        observer.prepared(prepared)

        spec = ReplicaSpec(name=name, artifact=prepared.artifact, engine=self.engine)
        service = await deploy(self.runtime, spec)
        try:
            observer.deployed(name, service.latest_status.info)
            if self.stress_requests:
                report = await stress_check(
                    service, Workload(), self.stress_requests, observer.progress
                )
                observer.stress_checked(report)
                report.raise_on_failure()
        except BaseException:
            await service.close()
            raise
        return service
