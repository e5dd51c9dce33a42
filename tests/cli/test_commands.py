import json
import tomllib
from importlib.metadata import packages_distributions

import pytest
import typer.main

from paddock.artifacts.reader import Artifact
from paddock.cli.main import app
from paddock.settings import Settings
from tests.support.server import paddock

# typer and rich, what they import, and what some environments load into every Python.
FOR_HELP = {"typer", "annotated-doc", "shellingham", "rich", "markdown-it-py", "mdurl", "Pygments"}
FOR_HELP |= {"attrs", "typing_extensions", "setuptools"}


def test_help_loads_nothing_heavy():
    result = paddock("--help", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0
    assert all(name in result.stdout for name in ("run", "chat", "decide", "quantize", "doctor"))
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    ours = {name.split(".")[1] for name in modules if name.startswith("paddock.")}
    assert ours == {"cli", "environment", "errors", "installation"}
    installed = packages_distributions()
    libraries = {each for name in modules for each in installed.get(name, ())} - {"paddock-llm"}
    assert "typer" in libraries
    assert not libraries - FOR_HELP


def test_every_setting_is_a_flag_that_shows_its_true_default():
    flags = {each.name: each for each in typer.main.get_command(app).commands["run"].params}
    assert set(flags) > set(Settings.model_fields)
    for name, field in Settings.model_fields.items():
        if field.default and not isinstance(field.default, tuple):
            assert type(field.default)(flags[name].show_default) == field.default


def test_version(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert paddock("--version").stdout == f"paddock {project['version']}\n"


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


@pytest.mark.slow
def test_quantize_prints_json_alone_on_standard_output(tiny_checkpoint, tmp_path):
    result = paddock("quantize", tiny_checkpoint, "--out", tmp_path / "q", "--json", "--threads", 1)
    report = json.loads(result.stdout)
    assert report["fidelity"] == Artifact(tmp_path / "q").info.fidelity.model_dump()
    assert "fidelity: mean KL" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["q"]
