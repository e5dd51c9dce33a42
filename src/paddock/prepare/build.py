"""Turns a fetched model into an artifact for the backend that suits it."""

from pathlib import Path

from paddock.artifacts.manifest import ArtifactInfo, read_manifest
from paddock.prepare.convert import as_safetensors
from paddock.prepare.quantize import check_fidelity, quantize
from paddock.prepare.variants import choose_variant
from paddock.spec.preparation import ReportProgress, Source
from paddock.spec.variants import BuildOptions
from paddock.telemetry import get_logger

__all__ = ["build", "check_built", "choose_variant"]

log = get_logger(__name__)


def build(
    source: Source, out: Path, options: BuildOptions, progress: ReportProgress
) -> ArtifactInfo:
    variant = choose_variant(source, options)
    log.debug("backend chosen", model=source.name, backend=variant.backend, reason=variant.reason)
    with as_safetensors(source, out, progress) as plain:
        if variant.backend == "native":
            assert variant.quantization != "original"
            quantize(
                plain,
                out,
                variant.quantization,
                max_kl=options.max_kl,
                threads=options.threads,
                progress=progress,
            )
        else:
            from paddock.prepare.repack import repack

            repack(plain, out, variant, options, progress)
    return read_manifest(out).info


def check_built(info: ArtifactInfo, max_kl: float | None) -> None:
    """Hold an artifact that was built earlier to today's limit."""
    if info.fidelity is not None and info.quantization != "original":
        check_fidelity(info.fidelity, info.quantization, max_kl)
