"""The flags that commands share. The defaults and ranges of settings live in `paddock.settings`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import typer

if TYPE_CHECKING:
    from paddock.settings import Settings

Command = TypeVar("Command", bound=Callable[..., None])

Flags = dict[str, Any]  # each parameter's annotation, by its name

Text = str | None
Texts = list[str] | None
Count = int | None
Number = float | None
File = Path | None
Switch = bool | None

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        envvar="PADDOCK_URL",
        show_default="http://127.0.0.1:8000",
        help="The server's address. Its key, if it has one, goes in PADDOCK_API_KEY.",
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        show_default="the server's default",
        help="A model's id, alias, name or repo.",
    ),
]
Id = Annotated[str, typer.Argument(metavar="ID", help="A submission's id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Flag(NamedTuple):
    kind: Any
    metavar: str | None
    help: str
    default: str | None = None  # as the help shows it; a flag that is not given is None
    spelling: str | None = None  # where it is not the parameter's name


def panel(title: str | None, **flags: Flag) -> Flags:
    """Flags that the help shows together."""

    def annotation(flag: Flag) -> Any:
        option = typer.Option(
            *filter(None, [flag.spelling]),
            help=flag.help,
            metavar=flag.metavar,
            show_default=flag.default or False,
            rich_help_panel=title,
        )
        return Annotated[flag.kind, option]

    return {name: annotation(flag) for name, flag in flags.items()}


def pick(flags: Flags, *names: str) -> Flags:
    return {name: flags[name] for name in names}


DEFAULT_CONTEXT = "8192, or the model's own if less"
_DEFAULT_PRECISION = "q8, or as they came for transformers"

BUILD_FLAGS = panel(
    "Model",
    revision=Flag(Text, "REF", "A branch, tag or commit on the Hub, for a single model.", "main"),
    quantization=Flag(
        Text, "q8|q4|bf16", "The precision in which the weights are stored.", _DEFAULT_PRECISION
    ),
    backend=Flag(Text, "NAME", "What runs the model: auto, native, transformers or vllm.", "auto"),
)
REMOTE_FLAGS = panel(
    "Model",
    remote_url=Flag(Text, "URL", "The OpenAI-compatible server that already runs the model."),
    remote_key_file=Flag(File, "FILE", "A file with that server's key."),
)
_MODEL = panel(
    "Model",
    quantization=Flag(
        Text,
        "q8|q4|bf16",
        "The weights' precision, if a submission names none. An artifact keeps its own.",
        _DEFAULT_PRECISION,
    ),
    backend=Flag(
        Text,
        "NAME",
        "What runs a model, if its submission does not say: auto, native, transformers or vllm.",
        "auto",
    ),
    max_kl=Flag(
        Number,
        "NATS",
        "Fail a model that quantizing changes by more than this mean KL divergence.",
        "0.02 for q8, 0.3 for q4, 0.005 for bf16",
    ),
    reward_model=Flag(
        Text,
        "MODEL",
        "The classifier that picks the best reply, for new submissions that name none.",
        "no model",
    ),
    reward_label=Flag(
        Text, "LABEL", "If that classifier has several labels, the one for a good reply."
    ),
)
_SERVER = panel(
    "Server",
    host=Flag(
        Text,
        "ADDRESS",
        "Where to listen. To let other machines in, also give --api-key-file.",
        "127.0.0.1",
    ),
    port=Flag(Count, "PORT", "The port to listen on. 0 picks a free one, and prints it.", "8000"),
    api_key_file=Flag(
        File, "FILE", "A file with an admin's key. With it, all but /health and /ready need a key."
    ),
    cors_origin=Flag(Texts, "ORIGIN", "Let web pages from this origin call the API. Repeatable."),
    max_queue=Flag(
        Count,
        "N",
        "How many requests may run or wait for each replica of a model before more get 429.",
        "32",
    ),
    max_decisions=Flag(Count, "N", "The most questions in one request for decisions.", "64"),
)
_ENGINE = panel(
    "Engine",
    threads=Flag(Count, "N", "How many threads each model uses.", "one for each usable core"),
    max_context=Flag(
        Count, "TOKENS", "The most tokens in a prompt and its reply together.", DEFAULT_CONTEXT
    ),
    kv_cache_mb=Flag(
        Count,
        "MIB",
        "Each model's memory for the text that it has read.",
        "four contexts on a CPU, if they fit",
    ),
    adapter_memory_mb=Flag(
        Count,
        "MIB",
        "The memory for the adapters that are loaded on one base model.",
        "half the base's size, from 128 to 2048",
    ),
    memory_mb=Flag(
        Count,
        "MIB",
        "The memory that all loaded models share. Idle ones are unloaded to keep to it.",
        "what is available",
    ),
    devices=Flag(
        Text,
        "LIST",
        "The devices that models may use, such as cpu, mps, or 0,1 for two GPUs.",
        "any",
    ),
    gpu_memory_mb=Flag(Count, "MIB", "The most memory that one model may take of each GPU."),
    draft=Flag(
        Text,
        "HOW",
        "How to guess tokens ahead, for speed: auto, off, lookup, or a small model.",
        "auto",
    ),
    deterministic=Flag(
        Switch, None, "Use only backends and settings whose answers repeat exactly."
    ),
)
_STATE = panel(
    "State",
    home=Flag(File, "DIR", "Where the server keeps its files.", "~/.paddock"),
    database_url=Flag(
        Text,
        "URL",
        "postgresql://USER@HOST/NAME or sqlite:///PATH. Give one that has a password in the "
        "variable or the config file, where no process list shows it.",
        "SQLite in the home",
    ),
    artifact_url=Flag(
        Text,
        "URL",
        "Where models are stored: a folder, or s3://BUCKET/PREFIX.",
        "a folder in the home",
    ),
    store_turns=Flag(
        Number,
        "DAYS",
        "Keep every chat request and its reply for so many days.",
        "only where a request asks",
    ),
)
_PIPELINE = panel(
    "Pipeline",
    stress_requests=Flag(
        Count, "N", "How many full-size trial requests a new model must answer; 0 for none.", "5"
    ),
    sanity_check=Flag(
        Switch, None, "After those requests, flag a model that is plainly broken.", "on"
    ),
    max_latency=Flag(
        Number, "SECONDS", "Fail a model if the 90th percentile of its trial requests takes longer."
    ),
    evaluate=Flag(Switch, None, "Measure each new model's speed and safety.", "on for serve"),
    target_latency=Flag(
        Number, "SECONDS", "Report each model's throughput at this mean time for a request.", "5"
    ),
    max_jobs=Flag(
        Count, "N", "How many submissions this server works on at once.", "1, or 256 on a cluster"
    ),
    stage_seconds=Flag(
        Number, "SECONDS", "The time limit for each stage of a submission.", "21600"
    ),
)
_CLUSTER = panel(
    "Cluster",
    runtime=Flag(Text, "NAME", "Where models run: local, ray or kserve.", "local"),
    ray_address=Flag(Text, "ADDRESS", "The address of a running Ray cluster.", "start one"),
    kubeconfig=Flag(File, "FILE", "The file that says how to reach Kubernetes.", "as kubectl does"),
    namespace=Flag(Text, "NAME", "The Kubernetes namespace."),
    image=Flag(Text, "IMAGE", "Paddock's container image, for the models' pods."),
    service_account=Flag(
        Text, "NAME", "The account that the models' pods run as, and reach S3 as."
    ),
    kserve_mode=Flag(
        Text,
        "MODE",
        "standard, knative, or auto, which uses Knative only for a model that scales to zero.",
        "auto",
    ),
)
_ARENA = panel(
    "Arena",
    judge=Flag(
        Text,
        "MODEL",
        "The chat model that judges battles and safety, or a trained head for one of them.",
    ),
    safety_judge=Flag(
        Text, "MODEL", "The model that judges safety.", "--judge, or else paddock-safety-1"
    ),
    rubric_file=Flag(File, "FILE", "A file that says what the judge should prefer in a reply."),
    votes_per_minute=Flag(Count, "N", "The most votes that one voter may cast in a minute.", "60"),
    min_family_friendly=Flag(
        Number, "SCORE", "Serve no chat model whose family-friendly score is lower, or is missing."
    ),
    control_length=Flag(Switch, None, "Take the effect of a reply's length out of the ratings."),
    eligibility=Flag(
        Texts, "RULE", "A rule that a model must meet to be ranked. Repeatable.", "num_battles>=30"
    ),
    retirement=Flag(Text, "on|dry-run|off", "Whether to deactivate models that keep losing.", "on"),
    retire_on_judge_votes=Flag(Switch, None, "Let the judge's votes retire models."),
    battle_quota=Flag(
        Count,
        "N",
        "Retire a model after so many battles, unless it is near the top; 0 is off.",
        "10000",
    ),
    keep_top=Flag(Count, "N", "How many of the top ranks that quota spares.", "3"),
    min_field=Flag(Count, "N", "Retire no model if that would leave fewer than this many.", "3"),
)
_OPERATION = panel(
    "Operation",
    config=Flag(File, "FILE", "A TOML file of these options."),
    drain_seconds=Flag(
        Number, "SECONDS", "How long requests may go on after Ctrl-C or SIGTERM.", "25"
    ),
    hang_seconds=Flag(
        Number, "SECONDS", "Restart a model's process once it has been stuck for so long.", "60"
    ),
    log_level=Flag(Text, "LEVEL", "debug, info, warning or error.", "info"),
    log_format=Flag(Text, "FORMAT", "console or json.", "console"),
)
SERVER_FLAGS = _MODEL | _SERVER | _ENGINE | _STATE | _PIPELINE | _CLUSTER | _ARENA | _OPERATION


def with_flags(*groups: Flags) -> Callable[[Command], Command]:
    """Gives a command these flags in place of its `**` parameter. `settings_from` reads them."""
    flags = {name: flag for group in groups for name, flag in group.items()}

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
    settings = load_settings(flags | overrides, Path(config) if config else None)
    configure_logging(settings.log_level, settings.log_format)
    return settings


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
