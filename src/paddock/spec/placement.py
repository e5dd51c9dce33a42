"""What a model's replicas need, and how many of them there are."""

from typing import Self

from pydantic import Field, model_validator

from paddock.spec.base import Record

MAX_REPLICAS = 1024


class Resources(Record):
    """For one replica. None leaves the choice to the runtime."""

    cpus: float | None = Field(default=None, ge=0, le=1024)
    memory_mb: int | None = Field(default=None, ge=1, le=1 << 24)
    gpus: float | None = Field(default=None, ge=0, le=64)
    accelerator_type: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][\w.-]{0,62}$")


class Autoscaling(Record):
    min_replicas: int = Field(default=1, ge=0, le=MAX_REPLICAS)
    max_replicas: int = Field(default=1, ge=1, le=MAX_REPLICAS)
    target_ongoing_requests: float | None = Field(default=None, gt=0, le=4096)  # a replica
    upscale_delay_seconds: float | None = Field(default=None, ge=0, le=86_400)
    downscale_delay_seconds: float | None = Field(default=None, ge=0, le=86_400)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is above max_replicas")
        return self
