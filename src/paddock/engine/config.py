"""The part of a checkpoint's config.json that the engine needs, checked."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from paddock.engine import _kernels
from paddock.engine.rope import Rope
from paddock.errors import CheckpointError

Width = Annotated[int, Field(ge=1, le=2**17)]
Positions = Annotated[int, Field(ge=1, le=2**30)]


class ModelConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    vocab_size: int = Field(ge=1, le=2**21)
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: int = Field(ge=1, le=1024)
    num_attention_heads: int = Field(ge=1, le=1024)
    num_key_value_heads: int = Field(ge=1, le=1024)
    head_dim: int = Field(ge=2, le=_kernels.MAX_HEAD_DIM, multiple_of=2)
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = Field(default=1e-6, gt=0)
    max_position_embeddings: Positions
    rope: Rope
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Positions | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    pad_token_id: Any = None  # only a classifier reads it, and some files give a list
    id2label: dict[int, str | int] | None = Field(default=None, min_length=1, max_length=2**16)
    num_labels: int = Field(default=2, ge=1, le=2**16)

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(_with_derived_values(config))
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc'])) or 'the shape'}: {problem['msg']}"
                + ("" if isinstance(problem["input"], dict) else f", not {problem['input']!r:.60}")
                for problem in error.errors()
            )
            raise CheckpointError(
                f"The engine cannot run the model that config.json describes ({problems}). "
                "Check that file against the one that the model was trained with."
            ) from None

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        group, remainder = divmod(self.num_attention_heads, self.num_key_value_heads)
        if remainder or group > _kernels.MAX_GROUP_HEADS:
            raise ValueError(
                "num_attention_heads must be num_key_value_heads times a whole number up to "
                f"{_kernels.MAX_GROUP_HEADS}"
            )
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    @property
    def trained_context(self) -> int:
        # Users turn YaRN on without raising max_position_embeddings.
        stretched = self.rope.original_max_position_embeddings * self.rope.factor
        return max(self.max_position_embeddings, int(stretched) if self.rope.kind == "yarn" else 0)

    @property
    def labels(self) -> tuple[str, ...]:
        names = self.id2label or {}
        return tuple(str(names.get(i, f"LABEL_{i}")) for i in range(len(names) or self.num_labels))

    def window(self, layer: int, *, slides: bool) -> int | None:
        """`slides` is the architecture's own rule, which `layer_types` overrides."""
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None


def _with_derived_values(config: Mapping[str, Any]) -> dict[str, Any]:
    values = _without_nulls(config)
    heads, hidden = values.get("num_attention_heads"), values.get("hidden_size")
    if isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
        values = {"num_key_value_heads": heads, "head_dim": hidden // heads, **values}
    # Older files spread the rotary settings over several keys.
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if isinstance(rope, Mapping):
        rope = {
            "original_max_position_embeddings": values.get("max_position_embeddings"),
            **{
                key: values[key] for key in ("rope_theta", "partial_rotary_factor") if key in values
            },
            **_without_nulls(values.get("rope_parameters")),
            **_without_nulls(rope),
        }
        if "type" in _without_nulls(values.get("rope_scaling")):
            rope["rope_type"] = values["rope_scaling"].get("rope_type") or rope["type"]
    return {**values, "rope": rope}


def _without_nulls(values: object) -> dict[str, Any]:
    items = values.items() if isinstance(values, Mapping) else ()
    return {key: value for key, value in items if value is not None}
