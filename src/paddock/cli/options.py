"""The flags that stand for settings. Their defaults and ranges live in `paddock.settings`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from paddock.settings import Settings


def _flag(panel: str, metavar: str, text: str, default: str | None = None) -> Any:
    return typer.Option(
        help=text, metavar=metavar, show_default=default or False, rich_help_panel=panel
    )


Text = str | None
Count = int | None
Number = float | None
File = Path | None

Model = Annotated[list[str] | None, _flag("Model", "MODEL", "The same as the argument.")]
Revision = Annotated[Text, _flag("Model", "REF", "A branch, tag or commit on the Hub.", "main")]
Quantization = Annotated[Text, _flag("Model", "q8|bf16", "How the weights are stored.", "q8")]
MaxKl = Annotated[
    Number, _flag("Model", "NATS", "Fail a model whose mean KL is above this.", "the profile's")
]
Threads = Annotated[Count, _flag("Engine", "N", "Threads for arithmetic.", "every usable core")]
MaxContext = Annotated[
    Count, _flag("Engine", "TOKENS", "The longest prompt plus answer.", "by the model")
]
KvCacheMb = Annotated[
    Count, _flag("Engine", "MIB", "Each model's memory for its KV cache.", "by the machine")
]
Host = Annotated[
    Text, _flag("Server", "ADDRESS", "Where to listen. Beyond loopback, needs a key.", "127.0.0.1")
]
Port = Annotated[Count, _flag("Server", "PORT", "0 picks a free one.", "8000")]
ApiKeyFile = Annotated[File, _flag("Server", "FILE", "Require the key in this file.")]
MaxQueue = Annotated[Count, _flag("Server", "N", "Running plus waiting requests a model.", "32")]
MaxDecisions = Annotated[Count, _flag("Server", "N", "Questions in one request.", "64")]
Home = Annotated[File, _flag("Operation", "DIR", "Where quantized models are kept.", "~/.paddock")]
Config = Annotated[File, _flag("Operation", "FILE", "A TOML file of these options.")]
StressRequests = Annotated[
    Count, _flag("Operation", "N", "Full-size trial requests before serving; 0 for none.", "5")
]
DrainSeconds = Annotated[
    Number, _flag("Operation", "SECONDS", "How long requests may finish after a signal.", "25")
]
HangSeconds = Annotated[
    Number, _flag("Operation", "SECONDS", "Restart a replica that is stuck this long.", "60")
]
LogLevel = Annotated[Text, _flag("Operation", "LEVEL", "debug, info, warning or error.", "info")]
LogFormat = Annotated[Text, _flag("Operation", "FORMAT", "console or json.", "console")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def settings_from(context: typer.Context, **overrides: object) -> "Settings":
    """The settings, with the flags of the running command on top. It also sets up the log."""
    from paddock.settings import Settings, load_settings
    from paddock.telemetry import configure_logging

    flags = {name: value for name, value in context.params.items() if name in Settings.model_fields}
    config = context.params.get("config")
    settings = load_settings(flags | overrides, os.environ, Path(config) if config else None)
    configure_logging(settings.log_level, settings.log_format)
    return settings
