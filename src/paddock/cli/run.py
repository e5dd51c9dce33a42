"""`paddock run`."""

import os
import signal
from typing import Annotated

import typer

from paddock.cli import options


def run(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help="Hub ids or folders. The first is the default model.",
            show_default=False,
        ),
    ] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    quantization: options.Quantization = None,
    max_kl: options.MaxKl = None,
    host: options.Host = None,
    port: options.Port = None,
    api_key_file: options.ApiKeyFile = None,
    max_queue: options.MaxQueue = None,
    max_decisions: options.MaxDecisions = None,
    threads: options.Threads = None,
    max_context: options.MaxContext = None,
    kv_cache_mb: options.KvCacheMb = None,
    home: options.Home = None,
    config: options.Config = None,
    stress_requests: options.StressRequests = None,
    drain_seconds: options.DrainSeconds = None,
    hang_seconds: options.HangSeconds = None,
    log_level: options.LogLevel = None,
    log_format: options.LogFormat = None,
) -> None:
    """Download, quantize and serve models until Ctrl-C.

    Every option is also a variable, such as PADDOCK_MAX_QUEUE, and a key of the config file.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))  # until the server has anything to stop
    settings = options.settings_from(context, model=[*(models or ()), *(model or ())] or None)

    from paddock.app.front import run_server
    from paddock.cli.narration import ServerNarrator

    with ServerNarrator(settings) as narrator:
        run_server(settings, narrator)
