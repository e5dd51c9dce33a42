"""0.1.0's own client and commands, taken from git's history, drive today's server."""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile

import pytest

from tests.releases.frozen import FOLDER, HOME, unpack
from tests.support.server import paddock, running_server

pytestmark = [pytest.mark.slow, pytest.mark.verify]

COMMIT = "8ffe3ab504897622c18d4b33659a3de07ecf070f"
# Each command that talks to a server, and something that it must print.
COMMANDS = {
    "list --all": "gone_v1",
    "show tiny-q8_v1": "deployed",
    "logs tiny-q4_v1": "fidelity",
    "cluster": "tiny-q8_v1",
    "decide --state Rain --question Wet? --option yes --option no": "yes",
    "submit {checkpoint} --name typed --best-of 1 --max-output-tokens 4": "typed_v1",
    "resubmit typed_v1 --temperature 0.5": "typed_v2",
    "blend typed_v1 typed_v2 --name mixed": "mixed_v1",
    "promote staging typed_v1": "staging",
    "unalias staging": "staging",
    "pin typed_v1 --json": '"pinned": true',
    "unpin typed_v1 --json": '"pinned": false',
    "evaluate typed_v1 --stop --json": "typed_v1",
    "deactivate typed_v2": "inactive",
    "redeploy typed_v2": "deployed",
    "teardown typed_v2 --json": "torndown",
    "leaderboard": "tiny-q8",
    "leaderboard --judge": "tiny-q8",
    "export": "May I come in?",
    "keys create linus --role client --json": '"key"',
    "keys list": "linus",
}


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    command = ["git", "-C", FOLDER.parents[1], "archive", COMMIT, "src"]
    if not shutil.which("git") or (got := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("0.1.0's client comes from git's history, which this copy lacks")
    with tarfile.open(fileobj=io.BytesIO(got.stdout)) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("0.1.0"), filter="data")
    return folder / "src"


@pytest.fixture(scope="module")
def server(old_source, tmp_path_factory):
    """Its address, and an admin's key."""
    folder = unpack((FOLDER / "0.1.0" / HOME).read_bytes(), tmp_path_factory.mktemp("stored"))
    with running_server(None, "--config", folder / "paddock.toml", home=folder / "home") as server:
        yield server.url, json.loads((folder / "seen.json").read_text())["keys"]["admin"]


def run_old(source, *words, **variables):
    """Without `site`, whose hook for an editable install would lead to today's source."""
    path = os.pathsep.join([str(source), *map(sysconfig.get_path, ("purelib", "platlib"))])
    result = paddock(*words, program=(sys.executable, "-S"), PYTHONPATH=path, **variables)
    assert result.returncode == 0, f"{words}: {result.stderr}"
    return result.stdout


def test_its_python_client(old_source, server, tiny_checkpoint):
    printed = run_old(old_source, FOLDER / "program_for_0_1_0.py", *server, tiny_checkpoint)
    assert printed.strip() == str(old_source / "paddock")


def test_its_commands(old_source, server, tiny_checkpoint):
    def run(line):
        words = shlex.split(line.format(checkpoint=shlex.quote(str(tiny_checkpoint))))
        variables = {"PADDOCK_URL": server[0], "PADDOCK_API_KEY": server[1], "COLUMNS": "200"}
        return run_old(old_source, "-m", "paddock", *words, **variables)

    assert run("chat Hello --plain --temperature 0 --max-tokens 8").strip()
    printed = {line: run(line) for line in COMMANDS}
    assert {line: text for line, text in printed.items() if COMMANDS[line] not in text} == {}
