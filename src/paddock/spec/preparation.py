"""What preparing a model takes and reports."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from paddock.spec.base import Record

Quantization = Literal["q8", "q4", "bf16"]


class Progress(Record):
    task: str  # such as "download" or "quantize"; one bar each
    done: int
    total: int
    unit: Literal["bytes", "steps"] = "steps"
    seconds_left: float | None = None  # of this task, at its pace so far


ReportProgress = Callable[[Progress], None]


class Source(Record):
    """A checkpoint on this machine."""

    name: str  # the Hub id, or the folder as given
    revision: str  # a commit, or a hash of a folder's contents
    folder: Path


class Fidelity(Record):
    """A quantized model's next-token distributions against the original's."""

    mean_kl: float  # nats
    top1_agreement: float
    perplexity_ratio: float
    tokens: int
