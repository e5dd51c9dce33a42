import json
import subprocess
from pathlib import Path

import pytest
import typer.main

from paddock.artifacts.reader import Artifact
from paddock.cli.main import app
from paddock.settings import Settings
from tests.support.server import PADDOCK, clean_environment


def paddock(*words, **variables):
    return subprocess.run(
        [*PADDOCK, *map(str, words)],
        env=clean_environment(**variables),
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_help_loads_nothing_heavy():
    result = paddock("--help", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0
    assert all(name in result.stdout for name in ("run", "chat", "decide", "quantize", "doctor"))
    packages = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in packages
    assert not packages & {"numpy", "pydantic", "fastapi", "httpx2", "huggingface_hub"}


def test_every_setting_is_a_documented_flag_that_shows_its_true_default(pytestconfig):
    flags = {each.name: each for each in typer.main.get_command(app).commands["run"].params}
    assert set(flags) > set(Settings.model_fields)
    manual = (pytestconfig.rootpath / "docs" / "options.md").read_text()
    for name, field in Settings.model_fields.items():
        assert f"| `{flags[name].opts[0]}`" in manual
        if field.default and not isinstance(field.default, tuple):
            assert type(field.default)(flags[name].show_default) == field.default


def test_version():
    assert paddock("--version").stdout.startswith("paddock ")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "Name a model"),
        (("a/b", "--host", "0.0.0.0"), "--api-key-file"),
        (("a/b", "--max-queue", "0"), "--max-queue is not valid"),
        (("a/b", "c/d", "--revision", "v1"), "one model"),
        (("a/b", "--config", "missing\x1b[2J"), r"Cannot read the config file missing\x1b[2J"),
    ],
)
def test_bad_options_get_one_plain_message(words, message, tmp_path):
    result = paddock("run", *words, "--port", 0, "--home", tmp_path, HF_HUB_OFFLINE="1")
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert message in line


def test_doctor_describes_the_machine_and_changes_nothing(tmp_path):
    facts = json.loads(paddock("doctor", "--json", PADDOCK_HOME=str(tmp_path / "new")).stdout)
    assert (facts["home"], facts["home_writable"]) == (str(tmp_path / "new"), True)
    assert min(facts["usable_cores"], facts["available_memory_bytes"], facts["free_disk_bytes"]) > 0
    assert list(tmp_path.iterdir()) == []


def test_doctor_fails_on_a_home_that_cannot_be_written():
    result = paddock("doctor", "--home", Path(__file__) / "home")
    assert result.returncode == 1
    assert "instruction set" in result.stdout
    assert "cannot be written" in result.stderr


@pytest.mark.slow
def test_quantize_prints_json_alone_on_standard_output(tiny_checkpoint, tmp_path):
    result = paddock("quantize", tiny_checkpoint, "--out", tmp_path / "q", "--json", "--threads", 1)
    report = json.loads(result.stdout)
    assert report["fidelity"] == Artifact(tmp_path / "q").info.fidelity.model_dump()
    assert "fidelity: mean KL" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["q"]
