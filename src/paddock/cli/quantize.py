"""`paddock quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from paddock.cli import options

_INTERRUPTED = 130


def quantize(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the artifact.")],
    revision: options.Revision = None,
    quantization: options.Quantization = None,
    max_kl: options.MaxKl = None,
    threads: options.Threads = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a model and report its fidelity. `paddock run DIR` serves the result."""
    import asyncio

    from paddock.app.signals import race, stop_signals
    from paddock.cli.narration import StageNarrator
    from paddock.jobs.home import clear_partial_files_beside
    from paddock.jobs.prepare import Recipe, export
    from paddock.runtimes.local import LocalRuntime

    recipe = Recipe.of(model, options.settings_from(context, model=[model]))
    out = out.absolute()

    async def build(narrator: StageNarrator) -> None:
        narrator.preparing(model)
        prepared = await export(LocalRuntime(), recipe, out, narrator.progress)
        narrator.prepared(prepared)
        if as_json:
            print(prepared.model_dump_json(indent=2, exclude={"reused"}))

    async def build_until_signal() -> bool:
        with stop_signals() as signals, StageNarrator(stderr=as_json) as narrator:
            try:
                await race(build(narrator), signals.first.wait())
            finally:
                clear_partial_files_beside(out)
            return signals.first.is_set()

    if asyncio.run(build_until_signal()):
        raise typer.Exit(_INTERRUPTED)
