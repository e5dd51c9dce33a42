"""`paddock quantize`, `check` and `manifest`, which work on a model with no server."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from paddock.cli.console import INTERRUPTED, note, show, show_json
from paddock.cli.model_flags import OVERRIDE_FLAGS, models_of
from paddock.cli.options import (
    BUILD_FLAGS,
    SERVER_FLAGS,
    AsJson,
    given,
    pick,
    settings_from,
    with_flags,
)


@with_flags(BUILD_FLAGS, pick(SERVER_FLAGS, "devices", "max_kl", "threads", "config"))
def quantize(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the artifact.")],
    as_json: AsJson = False,
    **_: object,
) -> None:
    """Quantize a model and report its fidelity. `paddock run DIR` serves the result."""
    import asyncio

    from paddock.artifacts.staging import clear_abandoned
    from paddock.cli.narration import StageNarrator
    from paddock.concurrency import race, stop_signals
    from paddock.quantize.orders import EXPORT, ExportOrder, build_options
    from paddock.runtimes.local.runtime import LocalRuntime
    from paddock.spec.hub_addresses import split_address

    settings, out = settings_from(context, model=[model]), out.absolute()
    wanted = build_options(settings)
    model, revision = split_address(model)
    order = ExportOrder(
        model=model, revision=settings.revision or revision, options=wanted, out=out
    )

    async def build(narrator: StageNarrator) -> None:
        narrator.say(f"Preparing {model}", "bold")
        prepared = await LocalRuntime().run_job(EXPORT, order, narrator.progress)
        for line in prepared.summary():
            narrator.say(f"  {line}")
        if as_json:
            print(prepared.model_dump_json(indent=2, exclude={"reused"}))

    async def build_until_signal() -> bool:
        with stop_signals() as signals, StageNarrator(stderr=as_json) as narrator:
            try:
                await race(build(narrator), signals.first.wait())
            finally:
                clear_abandoned(out.parent)
            return signals.first.is_set()

    if asyncio.run(build_until_signal()):
        raise typer.Exit(INTERRUPTED)


def _print_schema(asked: bool) -> None:
    if asked:
        from paddock.model_files.reader import model_file_schema

        show_json(model_file_schema())
        raise typer.Exit


@with_flags(OVERRIDE_FLAGS)
def check(
    file: Annotated[Path, typer.Argument(help="Paddock's YAML, or Aviary's, RayLLM's or Serve's.")],
    as_json: AsJson = False,
    schema: Annotated[
        bool,
        typer.Option(
            "--schema",
            callback=_print_schema,
            is_eager=True,
            help="Print the JSON schema of model files.",
        ),
    ] = False,
    **flags: object,
) -> None:
    """Read a model file and show what it would submit. Nothing is downloaded or deployed."""
    from paddock.model_files.reader import read_model_file

    found = read_model_file(file, flags)
    if as_json:
        show_json(found)
        return
    from paddock.runtimes.manifests import to_yaml

    for warning in found.warnings:
        note(f"Warning: {warning}")
    models = (model.model_dump(mode="json", exclude_defaults=True) for model in found.models)
    show(to_yaml(*models), end="")


class Kind(StrEnum):
    kserve = "kserve"
    rayservice = "rayservice"


_SITE_FLAGS = pick(SERVER_FLAGS, "namespace", "service_account", "kserve_mode")


@with_flags(BUILD_FLAGS, OVERRIDE_FLAGS, _SITE_FLAGS)
def manifest(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hub id or a model file.")],
    image: Annotated[str, typer.Option(help="Paddock's image in your registry.")],
    kind: Annotated[
        Kind, typer.Option(help="KServe's InferenceService, or KubeRay's RayService.")
    ] = Kind.kserve,
    artifact_url: Annotated[
        str | None, typer.Option(help="An S3 store, so that only the first pod quantizes.")
    ] = None,
    **_: object,
) -> None:
    """Print Kubernetes YAML that serves a model on its own. Nothing is downloaded or applied."""
    from paddock.artifacts.store import open_store
    from paddock.runtimes.kserve.manifest import on_its_own
    from paddock.runtimes.manifests import Site, to_yaml
    from paddock.runtimes.ray.manifest import ray_service

    if artifact_url:
        open_store(artifact_url, Path())  # refuses a bad URL, and one that holds credentials
    models = models_of(model, context.params)
    render = on_its_own if kind == Kind.kserve else ray_service
    site = Site(image, **given(**{name: context.params[name] for name in _SITE_FLAGS}))
    manifests = [render(each, site, artifact_url) for each in models]
    if not all(each.resources.memory_mb for each in models):
        note("The pods' memory is a guess from the model's name. `resources.memory_mb` sets it.")
    names = [each["metadata"]["name"] for each in manifests]
    for number, each in enumerate(manifests, 1):
        if names.count(each["metadata"]["name"]) > 1:
            each["metadata"]["name"] += f"-{number}"
    show(to_yaml(*manifests), end="")
