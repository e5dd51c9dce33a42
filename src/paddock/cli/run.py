"""`paddock run` and `paddock serve`."""

import asyncio
import gc
import os
import signal
from typing import TYPE_CHECKING, Annotated

import typer

from paddock.cli.model_flags import OVERRIDE_FLAGS, models_of, remote_fields
from paddock.cli.options import (
    BUILD_FLAGS,
    REMOTE_FLAGS,
    SERVER_FLAGS,
    Flag,
    Texts,
    panel,
    pick,
    settings_from,
    with_flags,
)
from paddock.errors import ConfigurationError

if TYPE_CHECKING:
    from socket import socket

    from paddock.settings import Settings
    from paddock.spec.submission import Submission


_MODEL_FLAG = panel("Model", model=Flag(Texts, "MODEL", "The same as the argument. Repeatable."))


@with_flags(_MODEL_FLAG, pick(BUILD_FLAGS, "revision"), REMOTE_FLAGS, OVERRIDE_FLAGS, SERVER_FLAGS)
def run(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help="Hub ids, folders or model files. The first chat model is the default.",
            show_default=False,
        ),
    ] = None,
    **_: object,
) -> None:
    """Download, quantize and serve models until Ctrl-C.

    Every option is also a variable, such as PADDOCK_MAX_QUEUE, and a key of the config file.
    """
    _exit_on_signals()
    settings = settings_from(context, model=[*(models or ()), *(context.params["model"] or ())])
    _serve(settings, _submissions(settings))


@with_flags(SERVER_FLAGS)
def serve(context: typer.Context, **_: object) -> None:
    """Take submissions and serve them until Ctrl-C. What was deployed before comes back.

    Every option is also a variable, such as PADDOCK_MAX_QUEUE, and a key of the config file.
    """
    _exit_on_signals()
    settings = settings_from(context)
    _serve(settings.model_copy(update={"evaluate": settings.evaluate is not False}), [])


def _exit_on_signals() -> None:
    """Until the server has anything to stop."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))


def _submissions(settings: "Settings") -> list["Submission"]:
    from paddock.model_files.reader import is_model_file

    models = list(dict.fromkeys(settings.model))
    if not models:
        raise ConfigurationError(
            "Name a model to run, such as: paddock run HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    for flag, value in (("--revision", settings.revision), ("--model-repo", settings.model_repo)):
        if value and len(models) > 1:
            raise ConfigurationError(f"{flag} belongs to one model, but several were given.")
    fields = remote_fields(settings.remote_url, settings.remote_key_file)
    over_a_file = settings.model_dump(exclude_unset=True)
    # These three are the server's defaults, so only a file that would beat them needs them.
    defaults = dict.fromkeys(("quantization", "backend", "max_context"))
    return [
        submission
        for model in models
        for submission in models_of(
            model, over_a_file if is_model_file(model) else over_a_file | defaults, fields
        )
    ]


def _serve(settings: "Settings", models: list["Submission"]) -> None:
    from paddock.http.listener import listen
    from paddock.settings import read_api_key

    api_key = read_api_key(settings)
    with listen(settings.host, settings.port) as listener:
        asyncio.run(_load_and_serve(settings, models, api_key, listener))


async def _load_and_serve(
    settings: "Settings", models: list["Submission"], api_key: str | None, listener: "socket"
) -> None:
    """The slow imports come once the port is bound, since a taken port should fail at once."""
    from paddock.server.head_start import head_start

    async with head_start(settings, models) as runtime:
        from paddock.cli.narration import ServerNarrator
        from paddock.server.front import run_server

        _collect_garbage_sooner()
        with ServerNarrator(settings) as narrator:
            await run_server(settings, models, api_key, listener, narrator, runtime)


def _collect_garbage_sooner() -> None:
    """Python puts off a full collection until its objects have grown by a quarter.

    With the modules' objects counted, thousands of requests would leave their garbage first.
    """
    gc.freeze()
    gc.collect()  # which counts them again
