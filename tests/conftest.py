import functools
import threading
from contextlib import closing

import httpcore2
import pytest
from filelock import FileLock

from paddock.artifacts.manifest import MANIFEST_FILE, read_manifest
from paddock.checkpoints.download import fetch
from paddock.checkpoints.host import list_gpus
from paddock.text.renderer import Renderer
from tests.support.checkpoints import SMOL, make_artifact, make_checkpoint
from tests.support.fixtures import admin, client, front, no_waiting, platform, shared_front  # noqa: F401
from tests.support.postgres import database_url, postgres  # noqa: F401
from tests.support.s3 import s3_server, s3_url  # noqa: F401
from tests.support.server import SIDE_BY_SIDE, running_server

pytest_plugins = ["tests.support.plugin"]


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def shared_dir(request):
    return request.config.getoption("--shared").resolve()


@pytest.fixture(scope="session", autouse=True)
def _commands_leave_logging_alone():
    """Or one that ran in this process would change what later tests log, and where it goes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("paddock.telemetry.configure_logging", lambda *_: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def _certificates_are_loaded_once():
    """Each HTTP client would take a tenth of a second to load them, even for plain HTTP."""
    with pytest.MonkeyPatch.context() as patch:
        once = functools.cache(httpcore2.default_ssl_context)
        patch.setattr(httpcore2, "default_ssl_context", once)
        yield


@pytest.fixture(scope="session", autouse=True)
def _templates_share_one_process():
    """Or each of hundreds of models would start a Python. Real servers still do."""
    ask, lock = Renderer._ask, threading.Lock()

    def ask_the_shared_one(_renderer, job):
        with lock:
            return ask(shared, job)

    with closing(Renderer()) as shared, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Renderer, "_ask", ask_the_shared_one)
        yield ask


@pytest.fixture
def own_template_processes(_templates_share_one_process, monkeypatch):
    """For a test of those processes, or of their limits."""
    monkeypatch.setattr(Renderer, "_ask", _templates_share_one_process)


@pytest.fixture(scope="session")
def gpu():
    if not (gpus := list_gpus()):
        pytest.skip("nvidia-smi finds no GPU")
    return gpus[0]


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_artifact(tiny_checkpoint, tmp_path_factory):
    return make_artifact(tiny_checkpoint, tmp_path_factory.mktemp("tiny") / "artifact")


@pytest.fixture(scope="session")
def smol_checkpoint():
    return fetch(SMOL, progress=lambda _: None).folder


@pytest.fixture(scope="session")
def smol_store(smol_checkpoint, tmp_path_factory):
    """The store that a first `paddock run` leaves. One worker makes it for all. Change no file."""
    own = tmp_path_factory.getbasetemp()
    home = (own.parent if SIDE_BY_SIDE else own) / "smol"
    with FileLock(home.with_suffix(".lock")):
        if not (home / "made").exists():
            with running_server(SMOL, "--max-context", 256, "--no-evaluate", home=home):
                (home / "made").touch()
    return home / "artifacts"


@pytest.fixture(scope="session")
def smol_artifact(smol_store, tmp_path_factory):
    (manifest,) = smol_store.glob(f"*/{MANIFEST_FILE}")
    folder = tmp_path_factory.mktemp("smol") / "artifact"
    folder.mkdir()
    for name in (MANIFEST_FILE, *read_manifest(manifest.parent).files):
        (folder / name).hardlink_to(manifest.with_name(name))
    return folder
