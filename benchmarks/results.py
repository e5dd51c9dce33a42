"""What a run of the benchmark found. `--json` writes this as it is."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from benchmarks.limits import Peak


@dataclass
class Timing:
    workload: str
    engine: str
    settings: dict[str, Any] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    limit_seconds: float = 0.0

    @property
    def median(self) -> float:
        return median(self.seconds)


@dataclass
class Results:
    model: str
    revision: str
    cpu: str
    instruction_set: str  # Paddock's; the peers choose their own
    threads: int
    tuned: bool
    timings: list[Timing] = field(default_factory=list)
    peaks: dict[str, Peak] = field(default_factory=dict)  # by workload
