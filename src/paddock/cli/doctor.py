"""`paddock doctor`."""

import typer

from paddock.cli import options


def installed_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("paddock-llm")
    except metadata.PackageNotFoundError:
        return "(not installed: running from source)"


def doctor(
    context: typer.Context,
    home: options.Home = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Show what this machine offers, and whether Paddock can run on it."""
    import json
    import platform
    import shutil

    from paddock.cli.progress import format_bytes
    from paddock.engine import machine
    from paddock.errors import ConfigurationError
    from paddock.jobs.home import Home
    from paddock.telemetry import printable

    folder = Home(options.settings_from(context).home)
    facts = {
        "paddock": installed_version(),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "instruction_set": machine.instruction_set(),
        "usable_cores": machine.usable_cores(),
        "available_memory_bytes": machine.available_memory_bytes(),
        "home": str(folder.folder),
        "home_writable": folder.writable,
        "free_disk_bytes": shutil.disk_usage(folder.nearest_existing).free,
    }
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        for name, value in facts.items():
            if isinstance(value, bool):
                value = "yes" if value else "no"
            elif isinstance(value, int) and name.endswith("_bytes"):
                value = format_bytes(value)
            print(f"{name.removesuffix('_bytes').replace('_', ' '):<18}{printable(str(value))}")
    if not folder.writable:
        raise ConfigurationError(
            f"The home folder {folder.folder} cannot be written. Choose another with --home."
        )
