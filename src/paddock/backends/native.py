"""The native engine as a `TokenModel`."""

from collections.abc import Sequence

from paddock.artifacts.reader import Artifact
from paddock.artifacts.tensor_checks import check_tensors
from paddock.backends.worker_model import WorkerModel, without_padding
from paddock.engine import _kernels, machine
from paddock.engine.architectures import build_graph
from paddock.engine.budget import plan_budget
from paddock.engine.engine import Engine
from paddock.engine.kv_pool import page_bytes
from paddock.engine.model import Model
from paddock.engine.worker import Worker
from paddock.spec.deployment import BackendStatus, Capabilities, EngineOptions, Load, ModelInfo

# Enough to keep the arithmetic busy, and few enough that replies in progress barely pause.
_STEP_TOKENS = 240


class NativeModel(WorkerModel[Engine]):
    def __init__(self, artifact: Artifact, options: EngineOptions, vocabulary_size: int) -> None:
        graph = build_graph(artifact.config)
        check_tensors(artifact, graph)
        budget = plan_budget(
            graph.config, options, artifact.nbytes, machine.available_memory_bytes()
        )
        instruction_set, threads = (
            machine.instruction_set(),
            options.threads or machine.usable_cores(),
        )
        model = Model(
            graph,
            artifact.tensors,
            _kernels.Executor(instruction_set, threads),
            pages=budget.pages,
            step_tokens=_STEP_TOKENS,
            max_context=budget.max_context,
        )
        super().__init__(Worker(Engine(model, len(graph.labels) or vocabulary_size)))
        self._pad_id = graph.config.pad_token_id
        self._weight_bytes, self._page_bytes = artifact.nbytes, page_bytes(graph.config)
        self._info = ModelInfo(
            architecture=graph.architecture,
            parameters=artifact.info.parameters,
            quantization=artifact.info.quantization,
            device=f"cpu ({instruction_set}, {threads} thread{'s' * (threads > 1)})",
            memory_bytes=budget.memory_bytes,
            max_context=budget.max_context,
            kv_capacity_tokens=self._worker.engine.capacity_tokens,
            vocabulary_size=vocabulary_size,
            capabilities=Capabilities(
                logprobs=True, raw_completion=True, constrained_output=True, deterministic=True
            ),
            labels=graph.labels,
            warnings=budget.warnings,
        )

    async def classify(self, prompts: Sequence[Sequence[int]]) -> list[tuple[float, ...]]:
        return await super().classify([without_padding(ids, self._pad_id) for ids in prompts])

    def status(self) -> BackendStatus:
        engine = self._worker.engine
        scheduler, tree = engine.scheduler, engine.scheduler.tree
        load = Load(
            running_sequences=len(scheduler.running),
            waiting_sequences=len(scheduler.waiting),
            kv_pages_total=tree.total,
            kv_pages_in_use=tree.in_use,
            kv_pages_cached=tree.cached,
            reserved_bytes=self._weight_bytes + tree.in_use * self._page_bytes,
            max_reserved_bytes=self._weight_bytes + engine.peak_pages * self._page_bytes,
            steps_total=engine.steps,
            preemptions_total=scheduler.preemptions,
            step_seconds=self._worker.step_seconds,
        )
        return BackendStatus(info=self._info, load=load)
