"""What a replica starts from, and what it reports."""

from pathlib import Path

from pydantic import Field

from paddock.spec.base import Record


class EngineOptions(Record):
    """None leaves the choice to the backend, which knows the model and the machine."""

    threads: int | None = Field(default=None, ge=1, le=1024)
    max_context: int | None = Field(default=None, ge=2)
    kv_cache_mb: int | None = Field(default=None, ge=1)


class ReplicaSpec(Record):
    name: str
    artifact: Path
    engine: EngineOptions = EngineOptions()


class Capabilities(Record):
    logprobs: bool
    raw_completion: bool
    constrained_output: bool
    deterministic: bool


class ModelInfo(Record):
    """Fixed for the life of a replica."""

    architecture: str
    parameters: int
    quantization: str
    device: str  # such as "cpu (avx512_vnni, 8 threads)"
    max_context: int
    kv_capacity_tokens: int
    vocabulary_size: int  # ids that the tokenizer knows; a checkpoint may pad past it
    capabilities: Capabilities
    warnings: tuple[str, ...] = ()


class Load(Record):
    """The engine now. Totals count from the replica's start."""

    running_sequences: int = 0
    waiting_sequences: int = 0
    kv_pages_total: int = 0
    kv_pages_in_use: int = 0  # held by requests
    kv_pages_cached: int = 0  # kept for reuse, and evictable
    reserved_bytes: int = 0  # the weights and the KV pages in use
    max_reserved_bytes: int = 0
    steps_total: int = 0
    preemptions_total: int = 0
    step_seconds: float = 0.0  # how long the current step has run; 0 between steps


class BackendStatus(Record):
    info: ModelInfo
    load: Load
