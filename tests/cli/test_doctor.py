import json
import socket
import sys

import pytest
from typer.testing import CliRunner

from paddock import installation
from paddock.cli.main import app
from tests.support.scripted_front import scripted_front
from tests.support.server import paddock

WITHOUT_KERNELS = (
    *(sys.executable, "-c"),
    "import sys; sys.modules['paddock.engine._kernels'] = None; import paddock.__main__",
)


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def examine(*flags, **variables):
        words = ["doctor", "--json", "--port", "0", "--home", "home", *map(str, flags)]
        result = CliRunner().invoke(app, words, env=variables, catch_exceptions=False)
        facts = json.loads(result.stdout)
        assert result.exit_code == bool(facts["problems"])
        assert result.stderr.splitlines() == [f"Problem: {each}" for each in facts["problems"]]
        return facts

    return examine


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_it_describes_the_machine_and_changes_nothing(doctor, tmp_path):
    facts = doctor()
    assert (facts["home"], facts["problems"]) == (str(tmp_path / "home"), [])
    assert min(facts["usable_cores"], facts["available_memory_bytes"], facts["free_disk_bytes"]) > 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (
            ("--home", "file/home"),
            "cannot be written. Put that right, or choose another with --home",
        ),
        (("--artifact-url", "file/store"), "choose another with --artifact-url"),
        (("--database-url", "sqlite:///absent/x.db"), "its folder is missing"),
        (("--database-url", "sqlite:///file"), "file is not a database"),
        (("--database-url", "mysql://x"), "must look like postgresql://"),
        (("--config", "file"), "is not valid TOML"),
        (("--host", "0.0.0.0"), "without a key"),
        (("--api-key-file", "file"), "must hold one line"),
    ],
)
def test_a_broken_setting_is_explained(doctor, tmp_path, flags, problem):
    (tmp_path / "file").write_text("Some words.\n" * 50)
    facts = doctor(*flags)
    assert facts["usable_cores"] > 0
    (found,) = facts["problems"]
    assert problem in found


def test_every_problem_is_named_at_once_and_no_password(doctor, closed_port):
    database = f"postgresql://me:s3cret@127.0.0.1:{closed_port}/paddock"
    facts = doctor("--home", f"{__file__}/home", PADDOCK_DATABASE_URL=database, PADDOCK_ISA="z80")
    isa, home, unreachable = facts["problems"]
    assert ("PADDOCK_ISA" in isa, "--home" in home, "refused" in unreachable) == (True,) * 3
    assert "s3cret" not in json.dumps(facts)


@pytest.mark.parametrize(
    ("flag", "value", "extra"),
    [
        ("--runtime", "ray", "ray"),
        ("--runtime", "kserve", "kubernetes"),
        ("--backend", "transformers", "torch"),
        ("--database-url", "postgresql://127.0.0.1/paddock", "postgres"),
    ],
)
def test_a_missing_extra_is_named(doctor, monkeypatch, flag, value, extra):
    monkeypatch.setitem(sys.modules, installation.EXTRAS[extra][0], None)
    facts = doctor(flag, value)
    assert extra not in facts["extras"]
    (problem,) = facts["problems"]
    assert f'pip install ".[{extra}]"' in problem


def test_a_taken_port_is_a_problem_unless_paddock_has_it(doctor):
    with scripted_front() as front:
        facts = doctor("--port", front.url.rpartition(":")[2])
    assert (facts["port_free"], facts["server_running"], facts["problems"]) == (
        False,
        front.url,
        [],
    )
    with socket.create_server(("127.0.0.1", 0)) as other:
        (problem,) = doctor("--port", other.getsockname()[1])["problems"]
    assert "is taken" in problem


@pytest.mark.parametrize("command", ["doctor", "serve"])
def test_missing_kernels_are_explained(command, tmp_path):
    result = paddock(command, "--port", 0, "--home", tmp_path, program=WITHOUT_KERNELS)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "kernels do not load" in line
