"""Which tests run, in what order, and how their processes are set up."""

import gc
import os
import re
from pathlib import Path

import pytest

from paddock import environment
from tests.support import server

_SLOW = tuple(
    f"tests/{line}"
    for line in (Path(__file__).parents[1] / "slow.txt").read_text().splitlines()
    if line and not line.startswith("#")
)
# A test gets these marks from the fixtures that it uses.
_FIXTURES = {
    "programs": {"browser", "postgres", "run_checks", "s3", "s3_server"},
    "slow": {"card", "smol_checkpoint", "tiny_checkpoint"},
}
# With one of these as a parameter, a test asks for the program's fixture only as it runs.
_PROGRAM_VARIANTS = ("postgresql", "postgresql and s3", "s3")
# These go first, so that no long file is left to run alone at the end.
_LONGEST = ("runtimes", "end_to_end", "docs", "server", "engine", "backends", "retrieval", "gpu")
# The long checks in these files load a model of gigabytes, or measure a server under load.
_ALONE = tuple(
    f"tests/{name}.py"
    for name in (
        *("compare/test_command", "end_to_end/test_acceptance", "end_to_end/test_long_chat"),
        *("end_to_end/test_overload", "end_to_end/test_thinking_and_tools"),
        *("evaluation/test_builtin_judge", "evaluation/test_judge", "quantize/test_native"),
        *("runtimes/test_ray", "soak/test_soak"),
    )
)


def pytest_addoption(parser):
    parser.addoption("--shared", type=Path, help="a folder of outside data and acceptance checks")
    parser.addoption("--without", action="append", default=[], help="leave out tests with a mark")
    parser.addoption("--fail-on-skip", action="store_true", help="for CI, which has every program")
    parser.addoption("--gpu", action="store_true", help="let the tests use this machine's GPU")
    parser.addoption("--fork-servers", action="store_true", help="spare each server its imports")


def pytest_configure(config):
    environment.collect_garbage_rarely()
    if config.getoption("--fork-servers"):
        server.usual_program = server.FORKED
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if config.getoption("numprocesses", None):  # the workers' NumPy reads it as it is imported
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not config.getoption("--gpu"):  # or `--backend auto` would take it
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


def pytest_ignore_collect(collection_path, config):
    """A file that is left out whole is not imported: its libraries may be slow, or absent."""
    marks = config.getoption("--without")
    if not marks or not collection_path.match("test_*.py"):
        return None
    if "slow" in marks and collection_path.relative_to(config.rootpath).as_posix() in _SLOW:
        return True
    pattern = rf"(?m)^pytestmark = .*mark\.({'|'.join(marks)})"
    is_marked = re.search(pattern, collection_path.read_text())
    return True if is_marked else None  # False would overrule other reasons to ignore it


def pytest_itemcollected(item):
    for mark, fixtures in _FIXTURES.items():
        if fixtures.intersection(item.fixturenames):
            item.add_marker(mark)
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(each, str) and each in _PROGRAM_VARIANTS for each in parameters):
        item.add_marker("programs")
    if item.nodeid.startswith(_SLOW):
        item.add_marker("slow")
    if item.nodeid.startswith(_ALONE):
        item.add_marker("alone")


def pytest_collection_modifyitems(config, items):
    """Checks that need outside material or a GPU are left out unless their option is given."""
    options = {"shared_dir": "--shared", "gpu": "--gpu"}
    absent = {fixture for fixture, option in options.items() if not config.getoption(option)}
    marks = config.getoption("--without")

    def runs(item):
        return absent.isdisjoint(item.fixturenames) and not any(map(item.get_closest_marker, marks))

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)
    places = {name: place - len(_LONGEST) for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: places.get(item.nodeid.removeprefix("tests/").split("/")[0], 0))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk every imported library


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats.get("skipped") and session.config.getoption("--fail-on-skip"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
