import os
import tempfile

import pytest

from tests.runtimes.contract import stored_spec
from tests.support.ray_cluster import VARIABLES


@pytest.fixture(scope="session", autouse=True)
def _variables(pytestconfig):
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short,  # sockets
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
        for name, value in (VARIABLES | {"RAY_TMPDIR": short}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def private(tmp_path_factory):
    """Where the server keeps its home and its sources. Workers that are added cannot see in."""
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="session")
def spec(store_url, tiny_artifact):
    return stored_spec(tiny_artifact, store_url)
