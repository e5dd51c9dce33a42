"""The flags that stand for a submission's fields, or override a model file's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddock.cli.console import note
from paddock.cli.options import (
    BUILD_FLAGS,
    DEFAULT_CONTEXT,
    REMOTE_FLAGS,
    Count,
    File,
    Flag,
    Number,
    Switch,
    Text,
    Texts,
    given,
    panel,
    pick,
)
from paddock.errors import ConfigurationError

if TYPE_CHECKING:
    from paddock.spec.submission import Submission


# `paddock.model_files` applies these by their names.
OVERRIDE_FLAGS = panel(
    "Model",
    model_repo=Flag(Text, "MODEL", "A Hub id or a folder, in place of a model file's."),
    cpus=Flag(
        Number,
        "N",
        "The CPUs for each replica, or serving process, on a cluster.",
        "--threads, or 1",
    ),
    gpus=Flag(Number, "N", "How many GPUs each replica must have; 0 for none.", "0"),
    accelerator_type=Flag(Text, "TYPE", "The GPUs' type, such as L40S.", "any"),
    min_replicas=Flag(Count, "N", "The fewest replicas on a cluster; 0 is allowed.", "1"),
    max_replicas=Flag(Count, "N", "The most replicas on a cluster.", "the fewest, or 1"),
    max_context=Flag(
        Count, "TOKENS", "The most tokens in a prompt and its reply together.", DEFAULT_CONTEXT
    ),
)
_FIELDS = panel(
    "Model",
    model_name=Flag(Text, "NAME", "What the leaderboard calls it.", spelling="--name"),
    quantization=Flag(
        Text, "q8|q4|bf16", "The weights' precision, in place of the server's choice."
    ),
    backend=Flag(Text, "NAME", "What runs the model: auto, native, transformers or vllm."),
    merge=Flag(
        Switch, None, "Merge an adapter into its base, which is faster if it is the only one."
    ),
    hf_token_file=Flag(File, "FILE", "A file with a Hub token, for a gated or private model."),
    reward_model=Flag(
        Text, "MODEL", "The classifier that picks the best of the candidate replies."
    ),
    reward_label=Flag(
        Text, "LABEL", "If that classifier has several labels, the one for a good reply."
    ),
    best_of=Flag(Count, "N", "How many candidates to write for each reply."),
    temperature=Flag(
        Number, "T", "How random the replies are; 0 always takes the likeliest token."
    ),
    max_input_tokens=Flag(Count, "N", "Shorten a conversation that has more tokens than this."),
    max_output_tokens=Flag(Count, "N", "The most tokens in a reply."),
    assignments=Flag(
        Texts,
        "FIELD=VALUE",
        "Set any field, such as generation_params.top_k=20. Repeatable.",
        spelling="--set",
    ),
)
FIELD_FLAGS = pick(BUILD_FLAGS, "revision") | _FIELDS | REMOTE_FLAGS
_PLAIN = (
    "model_name",
    "revision",
    "quantization",
    "backend",
    "merge",
    "reward_model",
    "reward_label",
)
_GENERATION = ("best_of", "temperature", "max_input_tokens", "max_output_tokens")


def models_of(
    model: str, flags: Mapping[str, object], fields: Mapping[str, object] | None = None
) -> "tuple[Submission, ...]":
    """What a MODEL argument stands for. A model file's warnings are printed."""
    from paddock.model_files.reader import read_models

    found = read_models(model, flags, fields)
    for warning in found.warnings:
        note(f"Warning: {warning}")
    return found.models


def fields_from(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Only those that were given."""
    from paddock.settings import read_key

    flags = given(**flags)
    fields = {name: flags[name] for name in _PLAIN if name in flags}
    fields |= remote_fields(flags.get("remote_url"), flags.get("remote_key_file"))
    if params := {name: flags[name] for name in _GENERATION if name in flags}:
        fields["generation_params"] = params
    if "hf_token_file" in flags:
        fields["hf_auth_token"] = read_key(flags["hf_token_file"], "Hub token file")
    for assignment in flags.get("assignments", ()):
        _assign(fields, assignment)
    return fields


def remote_fields(url: str | None, key_file: Path | None) -> dict[str, Any]:
    from paddock.settings import read_key

    if url is None:
        if key_file is not None:
            raise ConfigurationError("--remote-key-file needs --remote-url.")
        return {}
    return {"remote": {"url": url, "api_key": key_file and read_key(key_file, "remote key file")}}


def _assign(fields: dict[str, Any], assignment: str) -> None:
    """The value is JSON, or else plain text."""
    path, equals, text = assignment.partition("=")
    *parents, name = path.strip().split(".")
    for parent in parents:
        fields = fields.setdefault(parent, {}) if isinstance(fields, dict) else fields
    if not (equals and name and isinstance(fields, dict)):
        raise ConfigurationError(
            f"--set {path[:100]} does not name a field and a value, as in "
            "--set formatter.truncate_by_message=true."
        )
    if re.search(r"\\[nrt]", text) and not text.lstrip().startswith(('"', "[", "{")):
        raise ConfigurationError(
            f"--set {path[:100]} has a backslash, which is an escape only in JSON. Put the value "
            """in double quotes, as in --set 'formatter.response_template="Mara:\\n"'."""
        )
    try:
        fields[name] = json.loads("null" if text.strip() in ("None", "none") else text)
    except (ValueError, RecursionError):
        fields[name] = text
