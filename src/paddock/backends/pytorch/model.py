"""Any transformers language model or sequence classifier as a `TokenModel`."""

from typing import Any

import torch

from paddock.artifacts.reader import Artifact
from paddock.backends.devices import MB
from paddock.backends.pytorch.device import Device, choose_kind
from paddock.backends.pytorch.engine import Limits, TorchEngine
from paddock.backends.pytorch.runner import Runner
from paddock.backends.worker_model import WorkerModel
from paddock.checkpoints import layout, pretrained
from paddock.engine.cache.budget import settle_context
from paddock.engine.worker import Worker
from paddock.errors import ConfigurationError, OutOfMemoryError
from paddock.spec.deployment import BackendStatus, Capabilities, EngineOptions, Load, ModelInfo
from paddock.spec.requests import MAX_CANDIDATES

# Each question computes its last block again. On a GPU a short pass costs as much as a long one.
_BLOCK_TOKENS = {"cpu": 64, "mps": 128, "cuda": 256}
_DEFAULT_KV_CONTEXTS = 4


class TorchModel(WorkerModel[TorchEngine]):
    def __init__(self, artifact: Artifact, options: EngineOptions, vocabulary_size: int) -> None:
        kind = choose_kind(options)
        dtype, self._weight_bytes = _precision(artifact, kind)
        self._device = Device(kind, options, self._weight_bytes)
        try:
            model = _load(artifact, dtype, self._device.placement.device)
            labels = _labels(model) if layout.is_classifier(artifact.config) else ()
            self._runner = Runner(model, len(labels) or vocabulary_size, is_classifier=bool(labels))
        except torch.OutOfMemoryError:
            raise OutOfMemoryError(
                f"{self._device.description} ran out of memory while the model loaded. "
                "Raise --gpu-memory-mb, or deactivate another model."
            ) from None
        context, warnings = settle_context(options, layout.trained_context(artifact.folder))
        capacity = self._capacity(options, context)
        if capacity < context:
            warnings.append(
                f"The KV cache holds {capacity} tokens, fewer than --max-context ({context}), and "
                "longer requests will be refused. Raise --kv-cache-mb, or lower --max-context."
            )
        if not (self._runner.has_cache or labels):
            warnings.append(
                f"{type(model).__name__} cannot resume from a cache, so it reads the whole text "
                "again for every token. Long replies will be slow."
            )
        # A row's rounding depends on the size of its batch, which depends on timing.
        rows = 1 if options.deterministic else MAX_CANDIDATES
        self._limits = Limits(capacity, _BLOCK_TOKENS[kind], rows)
        # An encoder reads its whole text, so none of that may be dropped.
        pad_id = getattr(model.config, "pad_token_id", None) if self._runner.has_cache else None
        engine = TorchEngine(self._runner, self._limits, self._device.release)
        super().__init__(Worker(engine), pad_id)
        placement = self._device.placement
        most = placement.budget_bytes - placement.spare_bytes + capacity * self._runner.token_bytes
        self._info = ModelInfo(
            backend="transformers",
            architecture=artifact.info.architecture,
            parameters=artifact.info.parameters,
            quantization=artifact.info.quantization,
            device=self._device.description,
            gpu_counts=placement.gpu_counts,
            memory_bytes=None if placement.gpus else most,
            max_context=context,
            kv_capacity_tokens=capacity,
            vocabulary_size=vocabulary_size,
            labels=labels,
            capabilities=Capabilities(
                logprobs=True,
                raw_completion=True,
                constrained_output=True,
                deterministic=self._device.is_deterministic,
            ),
            warnings=tuple(warnings),
        )

    def status(self) -> BackendStatus:
        engine, page = self._worker.engine, self._limits.block_tokens
        reserved, most = self._device.memory() or (
            self._weight_bytes + tokens * self._runner.token_bytes
            for tokens in (engine.reserved_tokens, engine.peak_tokens)
        )
        load = Load(
            running_sequences=engine.count_sequences(admitted=True),
            waiting_sequences=engine.count_sequences(admitted=False),
            kv_pages_total=-(-self._limits.capacity_tokens // page),
            kv_pages_in_use=-(-engine.reserved_tokens // page),
            kv_pages_cached=engine.prefixes.tokens // page,
            reserved_bytes=reserved,
            max_reserved_bytes=most,
            steps_total=engine.steps,
            step_seconds=self._worker.step_seconds,
        )
        return BackendStatus(info=self._info, load=load)

    def _capacity(self, options: EngineOptions, context: int) -> int:
        token_bytes, roomy = self._runner.token_bytes, _DEFAULT_KV_CONTEXTS * context
        if not (token_bytes and self._runner.has_cache):
            return roomy
        if options.kv_cache_mb:
            return options.kv_cache_mb * MB // token_bytes
        # Half of what is spare: a cache is copied as it grows, and as candidates fork from it.
        return min(roomy, self._device.placement.spare_bytes // 2 // token_bytes)


def _precision(artifact: Artifact, kind: str) -> tuple[Any, int]:
    """The type to compute in, and the weights' size in it. Quantized ones are unpacked."""
    parameters = artifact.info.parameters
    if kind == "cpu" and artifact.info.quantization != "bf16":
        return torch.float32, 4 * parameters  # most processors are slow at 16 bits
    return "auto", max(artifact.nbytes, 2 * parameters)


def _load(artifact: Artifact, dtype: Any, device: str) -> Any:
    config, method = artifact.config, layout.quantization_method(artifact.config)
    if method == "compressed-tensors":
        # Left packed, the weights would be unpacked in the middle of the first request.
        unpacked = config["quantization_config"] | {"dequantize": True}
        config = config | {"quantization_config": unpacked}
    elif method:
        raise ConfigurationError(
            f"This checkpoint is quantized with {method!r}, which needs --backend vllm."
        )
    return pretrained.load(artifact.folder, config, dtype=dtype, device_map=device)


def _labels(model: Any) -> tuple[str, ...]:
    names = model.config.id2label
    return tuple(str(names.get(label, f"LABEL_{label}")) for label in range(len(names)))
