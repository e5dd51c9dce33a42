import pytest

from tests.support.artifacts import write_artifact


@pytest.fixture
def artifact(tmp_path):
    """A folder with a small artifact, alone in its parent."""
    return write_artifact(tmp_path / "artifact")
