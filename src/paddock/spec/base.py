"""The base of every serialisable record."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable, and strict about keys so that a misspelt one is never dropped silently."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
