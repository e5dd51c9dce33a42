"""Fixtures for the real platform, and its HTTP front, over scripted models."""

import openai
import pytest

from paddock import Client
from paddock.evaluation import profile
from paddock.work import stage_log
from tests.support.scripted_front import (
    KEY,
    saying,
    scripted_front,
    scripted_platform,
    skip_migrations,
)


@pytest.fixture(scope="module")
def shared_front():
    with scripted_front() as front:
        yield front


@pytest.fixture
def front(shared_front):
    shared_front.wait_until_idle()
    shared_front.service.script = saying("Hi", " there")
    shared_front.service.requests.clear()
    return shared_front


@pytest.fixture
def client(front):
    with openai.OpenAI(base_url=f"{front.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def admin(front):
    with Client(front.url, KEY) as client:
        yield client


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(stage_log, "RETRY_SECONDS", (0.001,) * len(stage_log.RETRY_SECONDS))
    monkeypatch.setattr(profile, "QUIET_SECONDS", 0.0)


@pytest.fixture
async def platform(database_url, tmp_path, no_waiting):
    """It runs on each database in turn."""
    if database_url is None:
        skip_migrations(tmp_path)
    async with scripted_platform(
        tmp_path, database_url=database_url, stress_requests=2
    ) as platform:
        platform.fleet.finish_starting()
        yield platform
