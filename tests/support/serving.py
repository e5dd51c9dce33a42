"""What tests of a real `paddock serve` share."""

import sys
from pathlib import Path

import pytest

from paddock.artifacts.store import open_store

DYING = (sys.executable, str(Path(__file__).with_name("dying_server.py")))
SMALL = ("--threads", 1, "--max-context", 256, "--kv-cache-mb", 16)
TURN = {"bot_name": "Mara", "chat_history": [{"sender": "user", "message": "Hello"}]}


def stored_keys(home, variables):
    """What the store of a server with these variables holds."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        url = variables.get("PADDOCK_ARTIFACT_URL", home / "artifacts")
        return open_store(url, home / "cache").keys()


def partial_files(home):
    return [*home.glob("*/.paddock-partial-*")]
