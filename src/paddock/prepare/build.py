"""Turns a fetched model into an artifact for the backend that suits it."""

from pathlib import Path

from paddock.artifacts.manifest import ArtifactInfo, read_manifest
from paddock.errors import ConfigurationError
from paddock.prepare.quantize import QUANTIZER_VERSION, check_fidelity, quantize
from paddock.spec.preparation import ReportProgress, Source
from paddock.spec.variants import BuildOptions, Variant
from paddock.telemetry import get_logger

log = get_logger(__name__)


def choose_variant(source: Source, options: BuildOptions) -> Variant:
    """What `build` would make. It reads no weights."""
    if options.backend not in ("auto", "native"):
        raise ConfigurationError(f"The {options.backend} backend cannot build {source.name}.")
    return Variant(
        backend="native",
        quantization=options.quantization or "q8",
        version=QUANTIZER_VERSION,
        reason="the native engine runs this architecture",
    )


def build(
    source: Source, out: Path, options: BuildOptions, progress: ReportProgress
) -> ArtifactInfo:
    variant = choose_variant(source, options)
    log.info("backend chosen", model=source.name, backend=variant.backend, reason=variant.reason)
    assert variant.quantization != "original"
    quantize(
        source,
        out,
        variant.quantization,
        max_kl=options.max_kl,
        threads=options.threads,
        progress=progress,
    )
    return read_manifest(out).info


def check_built(info: ArtifactInfo, max_kl: float | None) -> None:
    """Hold an artifact that was built earlier to today's limit."""
    if info.fidelity is not None and info.quantization != "original":
        check_fidelity(info.fidelity, info.quantization, max_kl)
