"""Runs the tests in on_ray/, each folder in a pytest of its own that `isolation` cuts off."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.isolation import can_isolate, isolated

pytestmark = pytest.mark.programs


@pytest.fixture
def run_isolated(pytestconfig, tmp_path):
    if find_spec("ray") is None:
        pytest.skip("needs the ray extra")
    if not can_isolate():
        pytest.skip("needs Linux's `unshare` and `ip`, and the right to make namespaces")

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-x", f"--basetemp={tmp_path}/in", *arguments]
        command += ["-W", "ignore"]  # Ray warns about its own code
        if shared := pytestconfig.getoption("--shared"):
            command.append(f"--shared={shared.resolve()}")
        outcome = subprocess.run(
            isolated(*command),
            cwd=Path(__file__).parent / "on_ray",
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3000,
        )
        print(outcome.stdout)
        assert outcome.returncode == 0

    return run


def test_on_a_cluster_of_two_workers(run_isolated):
    run_isolated("fixed", "-m", "not verify")


@pytest.mark.verify
@pytest.mark.usefixtures("smol_checkpoint")  # downloaded while there is a network
@pytest.mark.parametrize("folder", ["fixed", "autoscaled", "own"])
def test_at_length(run_isolated, folder):
    run_isolated(folder, "-m", "verify")
