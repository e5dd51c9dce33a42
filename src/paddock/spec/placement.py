"""What one replica needs, and how many replicas there may be."""

from typing import Self

from pydantic import Field, model_validator

from paddock.spec.base import Record

MAX_REPLICAS = 1024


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
