"""Keeps this version's surface and a home that it made, for every later version to be held to."""

import argparse
import json
import sys

import paddock
from tests.releases.frozen import FOLDER, HOME, SURFACE
from tests.releases.make_home import make_home
from tools.surface import current_surface


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true", help="if it was never published")
    folder = FOLDER / paddock.__version__
    if not parser.parse_args().replace and folder.exists():
        sys.exit(f"{folder.name} is frozen. Raise the version in pyproject.toml.")
    lines = [
        f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in current_surface().items()
    ]
    home = make_home()
    folder.mkdir(exist_ok=True)
    (folder / SURFACE).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / HOME).write_bytes(home)
    print(f"Froze {folder.name}: {len(lines)} entries, and a home of {len(home):,} bytes")


if __name__ == "__main__":
    main()
