"""The flags that override a model file. `model_files.overrides` applies them by their names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paddock.cli.remote import show

if TYPE_CHECKING:
    from paddock.spec.submission import Submission


def _flag(kind: Any, metavar: str, text: str) -> Any:
    option = typer.Option(help=text, metavar=metavar, show_default=False, rich_help_panel="Model")
    return Annotated[kind | None, option]


OVERRIDE_FLAGS = {
    "model_repo": _flag(str, "MODEL", "A Hub id or a folder, in place of a model file's."),
    "cpus": _flag(float, "N", "CPUs for each replica on a cluster."),
    "gpus": _flag(float, "N", "GPUs that each replica must have; 0 for none."),
    "accelerator_type": _flag(str, "TYPE", "Such as L40S, or `any`."),
    "min_replicas": _flag(int, "N", "The fewest replicas on a cluster; 0 is allowed."),
    "max_replicas": _flag(int, "N", "The most replicas on a cluster."),
    "max_context": _flag(int, "TOKENS", "Prompt plus answer."),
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
