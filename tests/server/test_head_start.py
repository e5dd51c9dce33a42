"""When the quantizer's process is started before the server."""

import pytest

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.home import Home
from paddock.server.head_start import head_start
from paddock.settings import Settings
from paddock.spec.submission import Submission
from tests.support.processes import children
from tests.support.scripted_backend import until

pytestmark = pytest.mark.anyio

MODEL = Submission(model_repo="org/model")
REMOTE = Submission(model_repo="model", remote={"url": "http://127.0.0.1:1/v1"})


@pytest.mark.slow
async def test_an_empty_home_starts_the_process(tmp_path):
    async with head_start(Settings(home=tmp_path), [REMOTE, MODEL]) as runtime:
        assert runtime.node_folder == tmp_path
        await until(lambda: children("quantize.job"))
    assert children("quantize.job") == []


@pytest.mark.parametrize(
    ("models", "settings"),
    [([], {}), ([REMOTE], {}), ([MODEL], {"runtime": "ray"}), ([MODEL], {"artifact_url": "store"})],
)
async def test_none_is_started_that_may_not_be_needed(tmp_path, models, settings):
    async with head_start(Settings(home=tmp_path, **settings), models) as runtime:
        assert runtime is None


async def test_a_restart_starts_none(tmp_path, tiny_artifact):
    FolderStore(Home(tmp_path).artifacts).put("tiny", tiny_artifact)
    async with head_start(Settings(home=tmp_path), [MODEL]) as runtime:
        assert runtime is None
