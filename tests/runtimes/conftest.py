import pytest


@pytest.fixture(autouse=True)
def _jobs_can_import_the_tests(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
