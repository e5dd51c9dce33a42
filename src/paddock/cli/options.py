"""The flags that stand for settings. Their defaults and ranges live in `paddock.settings`."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

if TYPE_CHECKING:
    from paddock.settings import Settings

Command = TypeVar("Command", bound=Callable[..., None])

_JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def _flag(panel: str, metavar: str, text: str, default: str | None = None) -> Any:
    return typer.Option(
        help=text, metavar=metavar or None, show_default=default or False, rich_help_panel=panel
    )


Text = str | None
Count = int | None
Number = float | None
File = Path | None
Switch = bool | None

Revision = Annotated[Text, _flag("Model", "REF", "A branch, tag or commit on the Hub.", "main")]
Quantization = Annotated[
    Text, _flag("Model", "q8|q4|bf16", "How the weights are stored.", "the backend's: q8 on a CPU")
]
Backend = Annotated[Text, _flag("Model", "NAME", "auto, native, transformers or vllm.", "auto")]
RemoteUrl = Annotated[Text, _flag("Model", "URL", "MODEL runs on this OpenAI-compatible server.")]
RemoteKeyFile = Annotated[File, _flag("Model", "FILE", "Holds that server's key.")]
MaxKl = Annotated[
    Number, _flag("Model", "NATS", "Fail a model whose mean KL is above this.", "the profile's")
]
Threads = Annotated[Count, _flag("Engine", "N", "Threads for arithmetic.", "every usable core")]
Devices = Annotated[Text, _flag("Engine", "LIST", "Such as cpu, mps, or 0,1 for two GPUs.", "any")]
Home = Annotated[File, _flag("State", "DIR", "Where the server keeps its files.", "~/.paddock")]
DatabaseUrl = Annotated[
    Text, _flag("State", "URL", "postgresql://USER@HOST/NAME", "SQLite in the home")
]
ArtifactUrl = Annotated[
    Text, _flag("State", "URL", "A folder, or s3://BUCKET/PREFIX.", "a folder in the home")
]
Config = Annotated[File, _flag("Operation", "FILE", "A TOML file of these options.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _option(kind: Any, panel: str, metavar: str, text: str, default: str | None = None) -> Any:
    return Annotated[kind, _flag(panel, metavar, text, default)]


RUN_FLAGS = {
    "model": _option(list[str] | None, "Model", "MODEL", "The same as the argument."),
    "revision": Revision,
    "remote_url": RemoteUrl,
    "remote_key_file": RemoteKeyFile,
}
SERVER_FLAGS = {
    "quantization": Quantization,
    "backend": Backend,
    "max_kl": MaxKl,
    "reward_model": _option(Text, "Model", "MODEL", "What `default` stands for.", "no model"),
    "host": _option(Text, "Server", "ADDRESS", "Beyond loopback, it needs a key.", "127.0.0.1"),
    "port": _option(Count, "Server", "PORT", "0 picks a free one.", "8000"),
    "api_key_file": _option(File, "Server", "FILE", "Require a key. This one is an admin's."),
    "max_queue": _option(Count, "Server", "N", "Running plus waiting requests a replica.", "32"),
    "max_decisions": _option(Count, "Server", "N", "Questions in one request.", "64"),
    "threads": Threads,
    "max_context": _option(Count, "Engine", "TOKENS", "Prompt plus answer.", "by the model"),
    "kv_cache_mb": _option(Count, "Engine", "MIB", "Each model's KV cache.", "by the machine"),
    "memory_mb": _option(Count, "Engine", "MIB", "For all loaded models.", "what is available"),
    "devices": Devices,
    "gpu_memory_mb": _option(Count, "Engine", "MIB", "A replica's limit on each GPU."),
    "deterministic": _option(Switch, "Engine", "", "Use a backend whose answers repeat exactly."),
    "home": Home,
    "database_url": DatabaseUrl,
    "artifact_url": ArtifactUrl,
    "stress_requests": _option(
        Count, "Pipeline", "N", "Full-size trial requests; 0 for none.", "5"
    ),
    "max_latency": _option(Number, "Pipeline", "SECONDS", "Fail a model whose trial p90 is above."),
    "evaluate": _option(Switch, "Pipeline", "", "Profile and score new models.", "on for serve"),
    "target_latency": _option(Number, "Pipeline", "SECONDS", "For the profile's throughput.", "5"),
    "max_jobs": _option(Count, "Pipeline", "N", "Pipelines at once.", "1, or 256 on a cluster"),
    "stage_seconds": _option(Number, "Pipeline", "SECONDS", "Each stage's time limit.", "21600"),
    "runtime": _option(Text, "Cluster", "NAME", "local, ray or kserve.", "local"),
    "ray_address": _option(Text, "Cluster", "ADDRESS", "A running Ray cluster.", "start one"),
    "kubeconfig": _option(File, "Cluster", "FILE", "How to reach Kubernetes.", "as kubectl does"),
    "namespace": _option(Text, "Cluster", "NAME", "The Kubernetes namespace."),
    "image": _option(Text, "Cluster", "IMAGE", "The container image of the replicas."),
    "judge": _option(Text, "Arena", "MODEL", "Judges battles and safety.", _JUDGE),
    "rubric_file": _option(File, "Arena", "FILE", "What the judge should prefer in a reply."),
    "votes_per_minute": _option(Count, "Arena", "N", "For each voter.", "60"),
    "min_family_friendly": _option(Number, "Arena", "SCORE", "Show people no model below this."),
    "control_length": _option(Switch, "Arena", "", "Take reply length out of the ratings."),
    "eligibility": _option(list[str] | None, "Arena", "RULE", "To be ranked.", "num_battles>=30"),
    "retirement": _option(Text, "Arena", "on|dry-run|off", "Retire models that lose.", "on"),
    "retire_on_judge_votes": _option(Switch, "Arena", "", "Let the judge's votes retire models."),
    "battle_quota": _option(Count, "Arena", "N", "Battles before retirement; 0 is off.", "10000"),
    "keep_top": _option(Count, "Arena", "N", "The ranks that the quota spares.", "3"),
    "min_field": _option(Count, "Arena", "N", "Retire none below this many models.", "3"),
    "config": Config,
    "drain_seconds": _option(Number, "Operation", "SECONDS", "For requests after a signal.", "25"),
    "hang_seconds": _option(
        Number, "Operation", "SECONDS", "Restart a replica stuck so long.", "60"
    ),
    "log_level": _option(Text, "Operation", "LEVEL", "debug, info, warning or error.", "info"),
    "log_format": _option(Text, "Operation", "FORMAT", "console or json.", "console"),
}


def with_flags(flags: Mapping[str, Any]) -> Callable[[Command], Command]:
    """Gives a command these flags in place of its `**` parameter. `settings_from` reads them."""

    def decorate(command: Command) -> Command:
        signature, keyword = inspect.signature(command), inspect.Parameter.KEYWORD_ONLY
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [inspect.Parameter(n, keyword, default=None, annotation=flags[n]) for n in flags]
        command.__dict__["__signature__"] = signature.replace(parameters=[*own, *added])
        return command

    return decorate


def settings_from(context: typer.Context, **overrides: object) -> "Settings":
    """The settings, with the flags of the running command on top. It also sets up the log."""
    from paddock.settings import Settings, load_settings
    from paddock.telemetry import configure_logging

    flags = {name: value for name, value in context.params.items() if name in Settings.model_fields}
    config = context.params.get("config")
    settings = load_settings(flags | overrides, os.environ, Path(config) if config else None)
    configure_logging(settings.log_level, settings.log_format)
    return settings
