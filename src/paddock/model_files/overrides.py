"""Flags that override a model file, so that it runs on other hardware without being edited."""

from collections.abc import Mapping

from paddock.model_files.draft import Draft
from paddock.spec.character import DEFAULT_OUTPUT_TOKENS

# A flag's name, and the submission's field that it sets.
OVERRIDES = {
    "model_repo": "model_repo",
    "revision": "revision",
    "quantization": "quantization",
    "backend": "backend",
    "max_context": "max_context",
    "cpus": "resources.cpus",
    "gpus": "resources.gpus",
    "accelerator_type": "resources.accelerator_type",
    "min_replicas": "autoscaling.min_replicas",
    "max_replicas": "autoscaling.max_replicas",
}
ANY_ACCELERATOR = "any"

Options = Mapping[str, object]


def apply_overrides(draft: Draft, flags: Options, fields: Options) -> None:
    """A flag also undoes what the file says that would contradict it."""
    given = {name: flags[name] for name in OVERRIDES if flags.get(name) is not None}
    implied: dict[str, object] = {}
    if "model_repo" in given:
        implied["revision"] = None
    if given.get("gpus") == 0:
        implied["accelerator_type"] = None
    if given.get("accelerator_type") == ANY_ACCELERATOR:
        given["accelerator_type"] = None
    least, most = (_count(draft, f"autoscaling.{end}_replicas") for end in ("min", "max"))
    if isinstance(flag := given.get("max_replicas"), int) and least and least > flag:
        implied["min_replicas"] = flag
    if isinstance(flag := given.get("min_replicas"), int) and most and most < flag:
        implied["max_replicas"] = flag
    for name, value in (implied | given).items():
        draft.set(OVERRIDES[name], value, "--" + name.replace("_", "-"))
    _set_fields(draft, fields, "")


def leave_room_to_answer(draft: Draft) -> None:
    """Aviary's limits are caps, which may overlap. Character chat's are shares of the context."""
    if not (context := _count(draft, "max_context")):
        return
    wanted = {
        name: _count(draft, f"generation_params.{name}")
        for name in ("max_output_tokens", "max_input_tokens")
    }
    output = min(wanted["max_output_tokens"] or DEFAULT_OUTPUT_TOKENS, context // 2)
    for name, limit in zip(wanted, (output, context - output), strict=True):
        if (wanted[name] or 0) > limit:
            draft.set(f"generation_params.{name}", limit, "--max-context")
            draft.notes.append(
                f"Character chat's {name} is {limit}, not {wanted[name]}, so that an input and "
                f"a reply both fit the context of {context} tokens."
            )


def _set_fields(draft: Draft, fields: Options, section: str) -> None:
    for name, value in fields.items():
        if isinstance(value, Mapping) and value:
            _set_fields(draft, value, f"{section}{name}.")
        else:
            draft.set(section + name, value, section + name)


def _count(draft: Draft, field: str) -> int | None:
    text = str(draft.get(field))
    return int(text) if text.isdecimal() and len(text) < 12 else None
