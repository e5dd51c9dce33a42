"""What is timed."""

from dataclasses import dataclass, field
from typing import Any

TEMPERATURE = 0.3
TOP_K = 80


@dataclass(frozen=True)
class Workload:
    name: str
    prompt_tokens: int
    new_tokens: int
    prompts: int = 1
    candidates: int = 1
    question_tokens: int = 0  # if set, the prompts share `prompt_tokens` and differ in this many


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("reply", prompt_tokens=2048, new_tokens=128, candidates=8),
        Workload("decide", prompt_tokens=2048, new_tokens=1, prompts=16, question_tokens=40),
        Workload("prefill", prompt_tokens=2048, new_tokens=1),
        Workload("single", prompt_tokens=64, new_tokens=128),
        Workload("crowd", prompt_tokens=256, new_tokens=128, prompts=8),
    )
}
ONE_CANDIDATE = Workload("reply-1", prompt_tokens=2048, new_tokens=128)


@dataclass(frozen=True)
class Job:
    """One run of a workload, the same for every engine."""

    prompts: list[list[int]]
    new_tokens: int
    candidates: int = 1
    shared_tokens: int = 0  # how many tokens every prompt starts with
    decisions: dict[str, Any] | None = field(default=None, repr=False)  # the prompts, as text

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.candidates

    @property
    def prompt_tokens(self) -> int:
        """Counting shared text once."""
        return self.shared_tokens + sum(len(prompt) - self.shared_tokens for prompt in self.prompts)

    @property
    def kv_tokens(self) -> int:
        return self.prompt_tokens + self.sequences * self.new_tokens
