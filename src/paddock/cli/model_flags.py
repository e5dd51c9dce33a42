"""The flags that override a model file. `model_files.overrides` applies them by their names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from paddock.cli.options import Count, Number, Text, flag
from paddock.cli.remote import show

if TYPE_CHECKING:
    from paddock.spec.submission import Submission


OVERRIDE_FLAGS = {
    "model_repo": flag(Text, "Model", "MODEL", "A Hub id or a folder, in place of a model file's."),
    "cpus": flag(Number, "Model", "N", "CPUs for each replica on a cluster.", "--threads, or 1"),
    "gpus": flag(Number, "Model", "N", "GPUs that each replica must have; 0 for none.", "0"),
    "accelerator_type": flag(Text, "Model", "TYPE", "The GPUs' type, such as L40S.", "any"),
    "min_replicas": flag(Count, "Model", "N", "The fewest on a cluster; 0 is allowed.", "1"),
    "max_replicas": flag(Count, "Model", "N", "The most on a cluster.", "the fewest, or 1"),
    "max_context": flag(Count, "Model", "TOKENS", "Prompt plus answer.", "by the model"),
}


def models_of(
    model: str, flags: Mapping[str, object], fields: Mapping[str, object] | None = None
) -> "tuple[Submission, ...]":
    """What a MODEL argument stands for. A model file's warnings are printed."""
    from paddock.model_files.reader import read_models

    found = read_models(model, flags, fields)
    for warning in found.warnings:
        show(f"Warning: {warning}", err=True)
    return found.models
