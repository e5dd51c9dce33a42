"""The prepare stage: download and quantize as one job, or find that it has been done."""

from pathlib import Path

from paddock.runtimes.protocol import Job, Runtime
from paddock.settings import Settings
from paddock.spec.base import Record
from paddock.spec.preparation import Fidelity, Quantization, ReportProgress


class Recipe(Record):
    model: str  # a Hub id, a checkpoint's folder or an artifact's folder
    revision: str | None = None
    quantization: Quantization = "q8"
    max_kl: float | None = None
    threads: int | None = None

    @classmethod
    def of(cls, model: str, settings: Settings) -> "Recipe":
        return cls(model=model, **settings.model_dump(include=set(cls.model_fields) - {"model"}))


class PrepareOrder(Record):
    recipe: Recipe
    folder: Path  # the home; for `export`, the artifact's own folder


class PreparedModel(Record):
    artifact: Path
    source: str
    revision: str
    architecture: str
    parameters: int
    quantization: Quantization
    artifact_bytes: int
    fidelity: Fidelity
    reused: bool


_INTO_HOME = Job("paddock.jobs.build:build_in_home", PrepareOrder, PreparedModel)
_INTO_FOLDER = Job("paddock.jobs.build:build_in_folder", PrepareOrder, PreparedModel)


async def prepare(
    runtime: Runtime, recipe: Recipe, home: Path, progress: ReportProgress
) -> PreparedModel:
    """See that the home has an intact artifact of the model."""
    return await runtime.run_job(_INTO_HOME, PrepareOrder(recipe=recipe, folder=home), progress)


async def export(
    runtime: Runtime, recipe: Recipe, out: Path, progress: ReportProgress
) -> PreparedModel:
    """Write a new artifact to a folder of the user's."""
    return await runtime.run_job(_INTO_FOLDER, PrepareOrder(recipe=recipe, folder=out), progress)
