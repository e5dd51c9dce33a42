"""Schemathesis on a real server's OpenAPI document. Generated names can reach no network."""

import subprocess
import sys

import pytest

from benchmarks.isolation import can_isolate, isolated
from tests.support.postgres import postgres  # noqa: F401

pytestmark = pytest.mark.programs


@pytest.fixture
def fuzz(tiny_artifact, tmp_path, pytestconfig):
    if not can_isolate():
        pytest.skip("needs Linux's `unshare` and `ip`, and the right to make namespaces")

    def fuzz(*flags):
        command = (sys.executable, "-m", "tests.fuzz.api_run", tiny_artifact, tmp_path, *flags)
        assert subprocess.run(isolated(*command), cwd=pytestconfig.rootpath).returncode == 0

    return fuzz


def test_no_request_gets_a_500_or_an_undocumented_answer(fuzz):
    fuzz("--examples", 12)


@pytest.mark.verify
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_at_length(fuzz, database, request):
    flags = ["--examples", 50, "--thorough"]
    if database == "postgresql":  # a Unix socket can be reached from another network namespace
        flags += ["--database-url", request.getfixturevalue("postgres").new_url(by_socket=True)]
    fuzz(*flags)
