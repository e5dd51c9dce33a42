"""The native engine as a `TokenModel`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

from paddock.artifacts.manifest import WEIGHTS_FILE
from paddock.artifacts.reader import Artifact
from paddock.artifacts.tensor_checks import check_adapter, check_tensors
from paddock.backends.worker_model import WorkerModel
from paddock.checkpoints import host
from paddock.engine import _kernels, machine
from paddock.engine.adapter import Adapter
from paddock.engine.architectures import build_graph
from paddock.engine.cache.budget import Budget, Room, adapter_room, plan_budget
from paddock.engine.cache.cache import Cache
from paddock.engine.cpu.cache_memory import slot_bytes
from paddock.engine.cpu.executor import CpuExecutor
from paddock.engine.drafts.lookup import Lookup
from paddock.engine.drafts.small_model import SmallModel
from paddock.engine.drafts.speculator import Drafter, Speculator
from paddock.engine.engine import Engine
from paddock.engine.executor import Pool
from paddock.engine.graph import DeltaRule, Graph
from paddock.engine.scheduler import Scheduler
from paddock.engine.worker import Worker
from paddock.errors import ConfigurationError
from paddock.installation import require_extra
from paddock.spec.deployment import BackendStatus, Capabilities, EngineOptions, Load, ModelInfo
from paddock.text.files import read_text
from paddock.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from paddock.engine.gpu.card import Card

# Enough to keep the arithmetic busy, and few enough that replies in progress barely pause.
_STEP_TOKENS = 240
_MB = 2**20
_LEAST_DRAFT_CACHE_MB = 256
_GPU_PROCESS_BYTES = 2 * 2**30  # on the host: PyTorch, CUDA's libraries and pinned memory


class _Started(NamedTuple):
    engine: Engine
    budget: Budget
    device: str
    card: "Card | None" = None


_Start = Callable[[Artifact, Graph, EngineOptions, int], _Started]  # the last is how many logits


class NativeModel(WorkerModel[Engine]):
    def __init__(
        self,
        artifact: Artifact,
        options: EngineOptions,
        vocabulary_size: int,
        draft: Artifact | None = None,
    ) -> None:
        graph = build_graph(artifact.config)
        check_tensors(artifact, graph)
        is_on_gpu, warnings = uses_gpu(options)
        start = _starter(options, is_on_gpu=is_on_gpu)
        # A state cannot be wound back past a drafted token that turns out to be wrong.
        drafts = options.draft != "off" and not any(isinstance(op, DeltaRule) for op in graph.ops)
        drafters: list[Drafter] = [Lookup()]
        draft_bytes = 0
        if drafts and draft and not graph.labels:
            if obstacle := _draft_obstacle(draft, artifact, vocabulary_size):
                warnings.append(f"{draft.info.source} drafts nothing for it, since {obstacle}.")
            else:
                small, draft_bytes = _start_drafter(start, draft, options, vocabulary_size)
                drafters.append(small)
                start = partial(_start_on_gpu, held_bytes=draft_bytes) if is_on_gpu else start
        engine, budget, device, self._card = start(
            artifact, graph, options, len(graph.labels) or vocabulary_size
        )
        if drafts:
            engine.speculator = Speculator(drafters, measures=options.draft != "lookup")
        super().__init__(Worker(engine), graph.pad_token_id)
        self._graph, self._artifact = graph, artifact
        self._weight_bytes, self._slot_bytes = artifact.nbytes, budget.slot_bytes
        self._info = ModelInfo(
            architecture=graph.architecture,
            parameters=artifact.info.parameters,
            quantization=artifact.info.quantization,
            device=device,
            gpu_counts={self._card.name: 1} if self._card and self._card.is_real else {},
            memory_bytes=_GPU_PROCESS_BYTES if is_on_gpu else budget.memory_bytes + draft_bytes,
            adapter_bytes=adapter_room(
                options, artifact.nbytes, 0 if is_on_gpu else budget.memory_bytes
            ),
            max_context=budget.max_context,
            kv_capacity_tokens=self._worker.engine.capacity_tokens,
            vocabulary_size=vocabulary_size,
            capabilities=Capabilities(
                logprobs=True, raw_completion=True, constrained_output=True, deterministic=True
            ),
            labels=graph.labels,
            warnings=(*warnings, *budget.warnings),
        )

    def with_adapter(self, artifact: Artifact, vocabulary_size: int) -> Self:
        """Another model on the same engine. Only this one is to be closed."""
        check_adapter(artifact, self._artifact, self._graph, vocabulary_size)
        adapted, name = copy.copy(self), artifact.files[WEIGHTS_FILE].sha256
        adapted._adapter = Adapter(
            name, artifact.tensors, vocabulary_size, self._graph, self._artifact.tensors
        )
        adapted._info = self._info.model_copy(update={"vocabulary_size": vocabulary_size})
        return adapted

    def status(self) -> BackendStatus:
        engine = self._worker.engine
        scheduler, pages = engine.scheduler, engine.cache.pools[Pool.PAGES]
        pools = [(slots, self._slot_bytes[pool]) for pool, slots in engine.cache.pools.items()]
        reserved, most_reserved = (self._card and self._card.reserved_bytes()) or (
            self._weight_bytes + sum(pool.in_use * size for pool, size in pools),
            self._weight_bytes + sum(pool.peak * size for pool, size in pools),
        )
        load = Load(
            running_sequences=len(scheduler.running),
            waiting_sequences=len(scheduler.waiting),
            kv_pages_total=pages.total,
            kv_pages_in_use=pages.in_use,
            kv_pages_cached=pages.cached,
            reserved_bytes=reserved,
            max_reserved_bytes=most_reserved,
            steps_total=engine.steps,
            preemptions_total=scheduler.preemptions,
            drafted_tokens_total=engine.speculator.drafted if engine.speculator else 0,
            kept_drafts_total=engine.speculator.kept if engine.speculator else 0,
            step_seconds=self._worker.step_seconds,
        )
        return BackendStatus(info=self._info, load=load)


def uses_gpu(options: EngineOptions) -> tuple[bool, list[str]]:
    """Whether to run on a card, and a warning if one stays idle."""
    if host.interprets_triton():
        require_extra("gpu", "PADDOCK_ISA=triton")
        return True, []
    if options.devices and not any(device.startswith("cuda") for device in options.devices):
        return False, []
    has_gpu = bool(options.devices or host.list_gpus())
    obstacle = host.gpu_engine_obstacle(options.devices) if has_gpu else "nvidia-smi finds no GPU"
    if obstacle and machine.asks_for_triton():
        raise ConfigurationError(
            f"PADDOCK_ISA=triton asks for a GPU, and {obstacle}. Unset it, or add "
            "TRITON_INTERPRET=1 to run the GPU's kernels on the CPU, slowly."
        )
    if obstacle:
        return False, [f"The model runs on the CPU, since {obstacle}."] * has_gpu
    several = f"The native engine uses one GPU of the {options.gpus}. --backend vllm uses them all."
    return True, [several] * (options.gpus > 1)


def _starter(options: EngineOptions, *, is_on_gpu: bool) -> _Start:
    if is_on_gpu:
        return _start_on_gpu
    instruction_set, count = machine.instruction_set(), options.threads or machine.usable_cores()
    device = f"cpu ({instruction_set}, {count} thread{'s' * (count > 1)})"
    # A model and its drafter share these, or each one's would spin while the other works.
    return partial(_start_on_cpu, _kernels.Threads(instruction_set, count), device)


def _draft_obstacle(draft: Artifact, model: Artifact, vocabulary_size: int) -> str | None:
    if draft.info.backend != "native" or build_graph(draft.config).labels:
        return "it is no chat model for the native engine"
    if Tokenizer(read_text(draft.folder / "tokenizer.json"), ()).size != vocabulary_size:
        return "it has another tokenizer"
    return "it is over half as large" if 2 * draft.nbytes > model.nbytes else None


def _start_drafter(
    start: _Start, draft: Artifact, options: EngineOptions, vocabulary_size: int
) -> tuple[SmallModel, int]:
    """With the memory that it takes."""
    check_tensors(draft, graph := build_graph(draft.config))
    own = options.model_copy(
        update={"kv_cache_mb": max(draft.nbytes // _MB, _LEAST_DRAFT_CACHE_MB)}
    )
    engine, budget, *_ = start(draft, graph, own, vocabulary_size)
    return SmallModel(engine, budget.max_context), budget.memory_bytes


def _start_on_gpu(
    artifact: Artifact,
    graph: Graph,
    options: EngineOptions,
    vocabulary_size: int,
    held_bytes: int = 0,
) -> _Started:
    from paddock.backends.native_gpu import start_on_gpu

    engine, budget, card = start_on_gpu(artifact, graph, options, vocabulary_size, held_bytes)
    return _Started(engine, budget, f"{card.device} ({card.name})", card)


def _start_on_cpu(
    threads: _kernels.Threads,
    device: str,
    artifact: Artifact,
    graph: Graph,
    options: EngineOptions,
    vocabulary_size: int,
) -> _Started:
    budget = plan_budget(
        graph,
        options,
        Room.on_host(options, machine.available_memory_bytes()),
        step_tokens=_STEP_TOKENS,
        slot_bytes=slot_bytes,
        weight_bytes=artifact.nbytes,
    )
    executor = CpuExecutor(
        graph,
        artifact.tensors,
        threads,
        budget.cache,
        step_tokens=_STEP_TOKENS,
        max_context=budget.max_context,
    )
    cache = Cache(budget.cache, _kernels.PAGE_TOKENS, _STEP_TOKENS)
    engine = Engine(executor, Scheduler(cache, graph.longest_short_text), vocabulary_size)
    return _Started(engine, budget, device)
