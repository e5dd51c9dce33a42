"""`paddock doctor`."""

from typing import TYPE_CHECKING

import typer

from paddock.cli import options
from paddock.errors import ConfigurationError, PaddockError

if TYPE_CHECKING:
    from paddock.settings import Settings

_EXTRAS = {"postgres": "psycopg", "torch": "transformers", "ray": "ray", "kubernetes": "lightkube"}


def installed_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("paddock-llm")
    except metadata.PackageNotFoundError:
        return "(not installed: running from source)"


def doctor(
    context: typer.Context,
    home: options.Home = None,
    database_url: options.DatabaseUrl = None,
    artifact_url: options.ArtifactUrl = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Show what this machine offers, and whether Paddock can run on it."""
    import json
    import platform
    import shutil
    from importlib.util import find_spec

    from paddock.backends.devices import describe_accelerators
    from paddock.cli.progress import format_bytes
    from paddock.engine import machine
    from paddock.jobs.home import Home
    from paddock.prepare.host import find_vllm
    from paddock.telemetry import printable

    settings = options.settings_from(context)
    folder = Home(settings.home)
    problems = {"database": _database_problem(settings), "artifact_store": _store_problem(settings)}
    facts = {
        "paddock": installed_version(),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "instruction_set": machine.instruction_set(),
        "usable_cores": machine.usable_cores(),
        "available_memory_bytes": machine.available_memory_bytes(),
        "accelerators": describe_accelerators(),
        "vllm_installed": find_vllm() is not None,
        "home": str(folder.folder),
        "home_writable": folder.writable,
        "free_disk_bytes": shutil.disk_usage(folder.nearest_existing).free,
        "extras": [name for name, module in _EXTRAS.items() if find_spec(module)],
        **{f"{name}_reachable": problem is None for name, problem in problems.items()},
    }
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        for name, value in facts.items():
            if isinstance(value, bool):
                value = "yes" if value else "no"
            elif isinstance(value, int) and name.endswith("_bytes"):
                value = format_bytes(value)
            elif isinstance(value, list):
                value = ", ".join(value) or "none"
            print(f"{name.removesuffix('_bytes').replace('_', ' '):<26}{printable(str(value))}")
    if not folder.writable:
        raise ConfigurationError(
            f"The home folder {folder.folder} cannot be written. Choose another with --home."
        )
    if any(problems.values()):
        raise ConfigurationError(" ".join(filter(None, problems.values())))


def _database_problem(settings: "Settings") -> str | None:
    import asyncio
    from contextlib import closing

    from paddock.db.database import Database
    from paddock.db.engines import parse_url, sqlite_file

    try:
        url = parse_url(settings.database_url, settings.home)
        if (file := sqlite_file(url)) is None or file.exists():  # a server makes a missing one
            with closing(Database(url)) as db:
                asyncio.run(db.check())
    except PaddockError as error:
        return error.message
    return None


def _store_problem(settings: "Settings") -> str | None:
    from paddock.artifacts.store import open_store
    from paddock.jobs.home import Home

    home = Home(settings.home)
    try:
        open_store(settings.artifact_url or home.artifacts, home.cache).has("any")
    except PaddockError as error:
        return error.message
    return None
