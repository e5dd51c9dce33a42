"""Rotary position embeddings, and the ways in which checkpoints stretch them."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from paddock.engine.tensors import Floats


class Rope(BaseModel):
    """The keys of `rope_parameters` in a config.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # "dynamic" changes nothing within the trained context, which is all that is served.
    kind: Literal["default", "dynamic", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(default=10000, gt=1)
    partial_rotary_factor: float = Field(default=1, ge=1, le=1)
    factor: PositiveFloat = 1
    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def table(self, head_dim: int, positions: int) -> Floats:
        """Each position's cosines, then its sines."""
        frequencies = self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
        stretched = self._share_stretched(frequencies, head_dim)
        frequencies *= stretched / self.factor + (1 - stretched)
        # In float32, as in training.
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
        table: Floats = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(self._amplitude())
        return table

    def _share_stretched(
        self, frequencies: NDArray[np.float64], head_dim: int
    ) -> NDArray[np.float64] | float:
        """For each frequency, from 0 (kept) to 1 (divided by `factor`)."""
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        if self.kind == "llama3":
            band = max(self.high_freq_factor - self.low_freq_factor, 1e-3)
            return np.clip((self.high_freq_factor - turns) / band, 0, 1)
        if self.kind == "yarn":
            low, high = (
                head_dim / 2 * math.log(turns[0] / beta, self.rope_theta)
                for beta in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, head_dim - 1)
            return np.clip((np.arange(head_dim // 2) - low) / (high - low or 1e-3), 0, 1)
        return float(self.kind == "linear")

    def _amplitude(self) -> float:
        if self.kind != "yarn":
            return 1
        if self.attention_factor:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth
