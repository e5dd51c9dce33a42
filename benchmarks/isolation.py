"""Runs a command with a network of loopback alone, and processes of its own.

Ray asks clouds' metadata addresses when it starts and leaves processes behind when it is killed,
so every Ray process of the tests and benchmarks lives in such a space, its driver included.
"""

import os
import subprocess
from pathlib import Path

UNSHARE = ("unshare", *(() if os.geteuid() == 0 else ("--map-root-user",)))
OWN_PROCESSES = ("--pid", "--fork", "--mount-proc", "--kill-child")
_MARK = "ISOLATED_FOR_RAY"


def isolated(*command):
    # The shell stays as process 1, to reap orphans.
    script = f'ip link set lo up && {_MARK}=1 "$@"; exit $?'
    return [*UNSHARE, "--net", *OWN_PROCESSES, "sh", "-c", script, "sh", *map(str, command)]


def can_isolate():
    try:
        return subprocess.run(isolated("true"), capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def is_isolated():
    """Whether this process runs under `isolated`. The kernel's routes must agree."""
    return _MARK in os.environ and len(Path("/proc/net/route").read_text().splitlines()) <= 1
