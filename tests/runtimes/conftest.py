import pytest

from benchmarks.isolation import is_isolated

pytest.register_assert_rewrite("tests.runtimes.contract")
collect_ignore = [] if is_isolated() else ["on_ray"]  # test_ray.py runs them, in isolation


@pytest.fixture(autouse=True)
def _jobs_can_import_the_tests(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
