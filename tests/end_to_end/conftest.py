"""A real server with the smallest real model, started once for each module."""

import os
import shutil

import openai
import pytest

import paddock
from tests.support.checkpoints import SMOL
from tests.support.postgres import postgres  # noqa: F401
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.scripted_front import KEY, http_client
from tests.support.server import running_server


@pytest.fixture(scope="module", params=["sqlite and a folder", "postgresql and s3"])
def storage(request):
    """Makes the variables that give a server an empty database and store of each kind."""

    def variables():
        if request.param == "sqlite and a folder":
            return {}
        database, s3 = map(request.getfixturevalue, ("postgres", "s3_server"))
        urls = {"PADDOCK_DATABASE_URL": database.new_url(), "PADDOCK_ARTIFACT_URL": s3.new_url()}
        return urls | s3.variables

    if request.param == "postgresql and s3":  # so that a skip comes before any work
        for name in ("postgres", "s3_server"):
            request.getfixturevalue(name)
    return variables


@pytest.fixture(scope="session")
def home(smol_store, tmp_path_factory):
    """Shared, so that each model is quantized once."""
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(smol_store, home / "artifacts", copy_function=os.link)
    return home


@pytest.fixture(scope="module")
def server(home):
    # `smol_store` has stress-checked this model, and its profile would keep a core busy.
    flags = ("--max-context", 1024, "--max-queue", 8, "--stress-requests", 0, "--no-evaluate")
    with running_server(SMOL, *flags, home=home, api_key=KEY) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def own_client(server):
    with paddock.Client(server.url, KEY) as client:
        yield client


@pytest.fixture
def http(server):
    with http_client(server.url, KEY) as http:
        yield http
