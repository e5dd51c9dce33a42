"""What a replica starts from, needs and reports, and how many replicas there may be."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, SecretStr, field_validator, model_validator

from paddock.spec.base import Record, pasted_secret
from paddock.spec.heads import HeadCard

BackendName = Literal["native", "transformers", "vllm", "openai"]
BackendChoice = Literal["auto", BackendName]
ModelKind = Literal["chat", "embedding", "reranker"]  # a reward model counts as the first
DraftMode = Literal["auto", "off", "lookup"]

MAX_DEVICES = 64

MAX_REPLICAS = 1024


def _device(name: str) -> str:
    """A bare number, and `cuda` alone, are CUDA devices."""
    match = re.fullmatch(r"cpu|mps|cuda|(?:cuda:)?(\d{1,3})", name.strip().lower(), re.ASCII)
    if match is None:
        raise ValueError("a device is cpu, mps, or a GPU's number such as 0 or cuda:1")
    return match[0] if match[0] in ("cpu", "mps") else f"cuda:{int(match[1] or 0)}"


Device = Annotated[str, AfterValidator(_device)]


class EngineOptions(Record):
    """None leaves the choice to the backend, which knows the model and the machine."""

    threads: int | None = Field(default=None, ge=1, le=1024)
    max_context: int | None = Field(default=None, ge=2)
    kv_cache_mb: int | None = Field(default=None, ge=1)
    adapter_memory_mb: int | None = Field(default=None, ge=1)
    memory_mb: int | None = Field(default=None, ge=1)  # plan as if the machine had no more
    # The devices that the replica may use. It takes the `gpus` that have the most free memory.
    devices: tuple[Device, ...] = Field(default=(), max_length=MAX_DEVICES)
    gpus: int = Field(default=1, ge=1, le=MAX_DEVICES)
    gpu_memory_mb: int | None = Field(default=None, ge=1)  # on each of them
    deterministic: bool = False
    draft: DraftMode = "auto"


class RemoteModel(Record):
    """A model on a server that speaks OpenAI's API. Its key is never shown or sent back."""

    # A submission's `model_repo` stands in for `model`.
    model_config = ConfigDict(hide_input_in_errors=True, json_schema_extra={"required": ["url"]})

    url: str = Field(max_length=2048)  # the part before /chat/completions
    model: str = Field(min_length=1, max_length=1024)
    api_key: SecretStr | None = Field(default=None, exclude=True)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        url = url.strip().rstrip("/")
        parts = urlsplit(url)
        is_plain = url.isprintable() and " " not in url and parts.port != 0
        if parts.scheme not in ("http", "https") or not parts.hostname or not is_plain:
            raise ValueError("the URL must look like http://host:8000/v1")
        if "@" in parts.netloc or "?" in url or "#" in url:
            raise ValueError("the URL must have no password or query: give the key on its own")
        return url if parts.path else f"{url}/v1"

    @field_validator("api_key")
    @classmethod
    def _check_key(cls, key: SecretStr | None) -> SecretStr | None:
        return pasted_secret(key, "key", 8192)


class ReplicaSpec(Record):
    """It names an artifact, or a remote model."""

    model_config = ConfigDict(hide_input_in_errors=True)

    name: str
    artifact: Path | None = None
    draft: Path | None = None  # the artifact of a smaller model, which may draft for it
    remote: RemoteModel | None = None
    backend: BackendChoice = "auto"  # `auto` is the one that the artifact was made for
    engine: EngineOptions = EngineOptions()
    is_reward_model: bool = False  # a cross-encoder then reads conversations, and not pairs

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if (self.artifact is None) == (self.remote is None):
            raise ValueError("give either an artifact or a remote model")
        return self

    def dump_with_secrets(self) -> dict[str, Any]:
        """For the private channel to a replica alone."""
        dump = self.model_dump(mode="json")
        if self.remote and self.remote.api_key:
            dump["remote"]["api_key"] = self.remote.api_key.get_secret_value()
        return dump


class Capabilities(Record):
    logprobs: bool
    raw_completion: bool
    constrained_output: bool
    deterministic: bool


class ModelInfo(Record):
    """Fixed for the life of a replica."""

    kind: ModelKind = "chat"
    backend: BackendName = "native"
    architecture: str
    parameters: int | None  # None: a remote server did not say
    quantization: str
    device: str  # such as "cpu (avx512_vnni, 8 threads)"
    gpu_counts: dict[str, int] = Field(default_factory=dict)  # such as {"NVIDIA L40S": 1}
    memory_bytes: int | None = None  # the most host memory that the replica can come to hold
    adapter_bytes: int = 0  # that it holds besides, at most, once it serves adapters
    max_context: int
    kv_capacity_tokens: int
    vocabulary_size: int  # ids that the tokenizer knows; a checkpoint may pad past it
    labels: tuple[str, ...] = ()  # a sequence classifier's; a model that generates has none
    head: HeadCard | None = None  # if it is one that `paddock train` made
    capabilities: Capabilities
    warnings: tuple[str, ...] = ()


class Load(Record):
    """The engine now. Totals count from the replica's start."""

    running_sequences: int = 0
    waiting_sequences: int = 0
    kv_pages_total: int = 0
    kv_pages_in_use: int = 0  # held by requests
    kv_pages_cached: int = 0  # kept for reuse, and evictable
    reserved_bytes: int = 0  # the weights and the KV pages in use; on a GPU, the device's figure
    max_reserved_bytes: int = 0
    steps_total: int = 0
    preemptions_total: int = 0
    drafted_tokens_total: int = 0
    kept_drafts_total: int = 0  # among those
    step_seconds: float = 0.0  # how long the current step has run; 0 between steps


class BackendStatus(Record):
    info: ModelInfo
    load: Load


class Resources(Record):
    """For each replica. They place it on a cluster; one machine shares all that it has."""

    cpus: float | None = Field(default=None, ge=0, le=1024)  # None: --threads, or else 1
    memory_mb: int | None = Field(default=None, ge=1, le=1 << 26)
    gpus: float = Field(default=0, ge=0, le=64)  # a fraction shares a card
    accelerator_type: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][\w.-]{0,62}$")

    @model_validator(mode="after")
    def _several_gpus_are_whole(self) -> Self:
        if self.gpus > 1 and self.gpus != int(self.gpus):
            raise ValueError("gpus above 1 must be a whole number")
        return self


class Autoscaling(Record):
    min_replicas: int = Field(default=1, ge=0, le=MAX_REPLICAS)
    max_replicas: int | None = Field(default=None, ge=1, le=MAX_REPLICAS)  # None: no scaling up
    initial_replicas: int | None = Field(default=None, ge=0, le=MAX_REPLICAS)
    target_ongoing_requests: float = Field(default=8, gt=0, le=4096)  # for each replica
    upscale_delay_seconds: float = Field(default=10, ge=0, le=86_400)
    downscale_delay_seconds: float = Field(default=300, ge=0, le=86_400)

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.min_replicas > self.most:
            raise ValueError("min_replicas is above max_replicas")
        return self

    @property
    def most(self) -> int:
        return self.max_replicas or max(self.min_replicas, 1)

    @property
    def first(self) -> int:
        """Never zero, since a new deployment must prove itself."""
        return min(max(self.initial_replicas or 0, self.min_replicas, 1), self.most)
