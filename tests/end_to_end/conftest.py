"""A real server with the smallest real model, started once for each module."""

import openai
import pytest

import paddock
from tests.support.checkpoints import SMOL
from tests.support.scripted_front import KEY, http_client
from tests.support.server import running_server


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """Shared, so that each model is quantized once."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(home):
    flags = ("--max-context", 1024, "--max-queue", 8)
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
