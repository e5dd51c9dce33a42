"""Turns a fetched model into an artifact for the backend that suits it, or checks a given one."""

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from paddock.artifacts.manifest import ArtifactInfo, damaged, read_manifest
from paddock.artifacts.reader import Artifact
from paddock.artifacts.tensor_checks import check_tensors
from paddock.checkpoints import host, layout
from paddock.checkpoints.convert import as_safetensors
from paddock.checkpoints.layout import AdapterSource, Source, check_config
from paddock.checkpoints.reader import Checkpoint
from paddock.checkpoints.sentence_modules import kind_of_artifact
from paddock.engine.architectures import build_graph
from paddock.errors import CheckpointError, OutOfMemoryError
from paddock.quantize.adapter import build_adapter
from paddock.quantize.fidelity import check_fidelity
from paddock.quantize.hardware import Hardware
from paddock.quantize.native import quantize
from paddock.quantize.variants import choose_variant
from paddock.spec.model_folders import module_files
from paddock.spec.progress import ReportProgress
from paddock.spec.quantization import BuildOptions
from paddock.telemetry import get_logger
from paddock.text.codec import TextCodec
from paddock.text.files import TEXT_FILES

_PROCESS_BYTES = 300 * 2**20
_TORCH_BYTES = 512 * 2**20
_BYTES_PER_WEIGHT = 10  # of the largest layer: a little over the peaks of models up to 7B
# A smaller checkpoint takes the CPU less time than a card needs to compile its kernels.
WORTH_A_CARD_BYTES = 2 * 2**30
_LEAST_FREE_GPU_BYTES = 3 * 2**30

log = get_logger(__name__)


def build(
    source: Source, out: Path, options: BuildOptions, progress: ReportProgress
) -> ArtifactInfo:
    """An artifact that is whole, so an adapter is merged into its base."""
    variant = choose_variant(source, options.model_copy(update={"merge": True}))
    log.debug("backend chosen", model=source.name, backend=variant.backend, reason=variant.reason)
    with as_safetensors(source, out, progress) as plain:
        if variant.backend == "native":
            assert variant.quantization != "original"
            work = partial(quantize, plain, out, variant.quantization, progress=progress)
            work = partial(work, max_kl=options.max_kl, threads=options.threads)
            _on_best_hardware(work, plain, options)
        else:
            from paddock.quantize.repack import repack, repack_for_retrieval

            if variant.kind == "chat":
                repack(plain, out, variant, options, progress)
            else:
                repack_for_retrieval(plain, out, variant, progress)
    return read_manifest(out).info


def build_beside(
    source: AdapterSource, base: Path, out: Path, options: BuildOptions, progress: ReportProgress
) -> None:
    """An adapter's artifact, to be served beside the one in `base`."""
    work = partial(build_adapter, source, Artifact(base), out, options, progress)
    _on_best_hardware(work, source.base, options)


def _on_best_hardware(work: Callable[..., object], source: Source, options: BuildOptions) -> None:
    """On a card if that is worth it. Replicas may leave too little of it, and then the CPU does."""
    try:
        if card := _card_for(source, options):
            work(hardware=card)
            return
    except OutOfMemoryError:
        log.warning("the GPU has too little free memory, so the CPU quantizes", model=source.name)
    work()


def _card_for(source: Source, options: BuildOptions) -> Hardware | None:
    if (
        sum(path.stat().st_size for path in source.folder.glob("*.safetensors"))
        < WORTH_A_CARD_BYTES
    ):
        return None
    gpu = max(host.allowed_gpus(options.devices), key=lambda gpu: gpu.free_bytes, default=None)
    if gpu is None or gpu.free_bytes < _LEAST_FREE_GPU_BYTES:
        return None
    if host.gpu_engine_obstacle(options.devices):
        return None
    from paddock.engine.gpu.card import Card
    from paddock.engine.gpu.self_check import checked
    from paddock.quantize.on_card import OnCard

    return OnCard(checked(Card.open(gpu.device)))


def peak_memory_bytes(source: Source, *, merges: bool = False) -> int:
    """About the most that `build` holds. It works through the model a layer at a time."""
    folder = source.base.folder if isinstance(source, AdapterSource) else source.folder
    try:
        checkpoint = Checkpoint(folder)
    except CheckpointError:
        if not any((folder / name).exists() for name in layout.PICKLE_FILES):
            return _PROCESS_BYTES  # it is damaged, which `build` says at once
        # PyTorch converts pickles a file at a time.
        return _TORCH_BYTES + max(path.stat().st_size for path in folder.iterdir())
    layers: Counter[str] = Counter()
    for name in checkpoint:
        if layer := re.match(r".*?\.\d+\.", name):
            layers[layer[0]] += math.prod(checkpoint.shape(name))
    quantizing = _PROCESS_BYTES + _BYTES_PER_WEIGHT * max(layers.values(), default=0)
    return max(quantizing, checkpoint.nbytes) + _TORCH_BYTES if merges else quantizing


def check_built(info: ArtifactInfo, max_kl: float | None) -> None:
    """Hold an artifact that was built earlier to today's limit."""
    if info.fidelity is not None and info.quantization != "original":
        check_fidelity(info.fidelity, info.quantization, max_kl)


def check_ready_made(folder: Path) -> None:
    """Holds an artifact that was made elsewhere to all that a checkpoint would be held to."""
    artifact = Artifact(folder)
    artifact.verify()
    if artifact.info.base_revision:
        raise CheckpointError(
            f"{folder} is an adapter's artifact, which is nothing without its base's. Submit the "
            "adapter itself, or make a whole artifact of it with `paddock quantize`."
        )
    is_for_retrieval = kind_of_artifact(folder) != "chat"
    if not is_for_retrieval:
        with closing(TextCodec.from_folder(folder)) as codec:
            if artifact.info.backend == "native":
                graph = build_graph(artifact.config)
                check_tensors(artifact, graph)
                codec.check_fits(graph.vocabulary_size)
                return
    check_config(artifact.config)
    checkpoint = Checkpoint(folder)
    shards = {str(checkpoint.path(name).relative_to(folder)) for name in checkpoint}
    listed = read_manifest(folder).files.keys()
    # transformers obeys other files that it finds, such as an adapter's config.
    modules = (path.name for path in module_files(folder).values())
    if odd := (listed - {*TEXT_FILES, layout.INDEX_FILE, *modules}) ^ shards:
        raise damaged(folder, f"its manifest and its weights' index disagree about {min(odd)!r}")
    if host.has_torch():  # without it, only vLLM can load this, within its share of a card
        from paddock.checkpoints import pretrained

        headless = is_for_retrieval and not layout.is_classifier(artifact.config)
        pretrained.check_size(artifact.config, checkpoint.nbytes, headless=headless)
