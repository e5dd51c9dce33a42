"""The prepare stage's work. It runs in a job's process, never in the front."""

import shutil
from pathlib import Path

from paddock.artifacts.manifest import MANIFEST_FILE
from paddock.artifacts.reader import Artifact
from paddock.errors import ArtifactError
from paddock.fleet.names import local_folder
from paddock.jobs.home import Home
from paddock.jobs.prepare import PreparedModel, PrepareOrder, Recipe
from paddock.prepare.download import fetch, resolve_cached
from paddock.prepare.hub import HubUnreachableError
from paddock.prepare.quantize import QUANTIZER_VERSION, check_fidelity, quantize
from paddock.spec.preparation import ReportProgress, Source
from paddock.telemetry import get_logger

log = get_logger(__name__)


def build_in_home(order: PrepareOrder, progress: ReportProgress) -> PreparedModel:
    recipe, home = order.recipe, Home(order.folder)
    variant = f"{recipe.quantization}-v{QUANTIZER_VERSION}"
    if folder := local_folder(recipe.model):
        if (folder / MANIFEST_FILE).is_file():
            return _use_in_place(Artifact(folder), recipe)
        return _build_once(home, _fetch(recipe, progress), variant, recipe, progress)

    # The Hub is asked only for what is not here, or for where a named revision points now.
    ref = recipe.revision or "main"
    source = None if recipe.revision else resolve_cached(recipe.model)
    kept = None if source else _intact(home.recall(recipe.model, ref, variant))
    if kept and recipe.revision in (None, kept.info.revision):
        return _reuse(kept, recipe)
    try:
        source = source or _fetch(recipe, progress)
    except HubUnreachableError:
        if kept:
            return _reuse(kept, recipe)
        raise
    prepared = _build_once(home, source, variant, recipe, progress)
    home.remember(recipe.model, ref, variant, prepared.artifact)
    return prepared


def build_in_folder(order: PrepareOrder, progress: ReportProgress) -> PreparedModel:
    return _build(_fetch(order.recipe, progress), order.folder, order.recipe, progress)


def _fetch(recipe: Recipe, progress: ReportProgress) -> Source:
    return fetch(recipe.model, revision=recipe.revision, progress=progress)


def _build_once(
    home: Home, source: Source, variant: str, recipe: Recipe, progress: ReportProgress
) -> PreparedModel:
    # A folder goes by its own name, so that any spelling of its path finds the same artifact.
    name = source.folder.name if local_folder(recipe.model) else recipe.model
    folder = home.artifact(name, source.revision, variant)
    if kept := _intact(folder):
        return _reuse(kept, recipe)
    with home.building(folder):
        if kept := _intact(folder):  # whoever held the lock has built it
            return _reuse(kept, recipe)
        if folder.exists():
            log.warning("rebuilding a damaged artifact", artifact=str(folder))
            shutil.rmtree(folder, ignore_errors=True)
        return _build(source, folder, recipe, progress)


def _build(source: Source, out: Path, recipe: Recipe, progress: ReportProgress) -> PreparedModel:
    quantize(
        source,
        out,
        recipe.quantization,
        max_kl=recipe.max_kl,
        threads=recipe.threads,
        progress=progress,
    )
    return _describe(Artifact(out), reused=False)


def _intact(folder: Path | None) -> Artifact | None:
    if folder is None:
        return None
    try:
        artifact = Artifact(folder)
        artifact.verify()
    except ArtifactError:
        return None
    return artifact


def _use_in_place(artifact: Artifact, recipe: Recipe) -> PreparedModel:
    """Whoever made the artifact accepted its fidelity, so only a limit that is given applies."""
    artifact.verify()
    return _describe(artifact, reused=True) if recipe.max_kl is None else _reuse(artifact, recipe)


def _reuse(artifact: Artifact, recipe: Recipe) -> PreparedModel:
    check_fidelity(artifact.info.fidelity, artifact.info.quantization, recipe.max_kl)
    return _describe(artifact, reused=True)


def _describe(artifact: Artifact, *, reused: bool) -> PreparedModel:
    return PreparedModel(
        artifact=artifact.folder,
        artifact_bytes=artifact.nbytes,
        reused=reused,
        **artifact.info.model_dump(exclude={"quantizer_version"}),
    )
