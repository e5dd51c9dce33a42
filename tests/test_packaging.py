"""What people install: the source package, and the wheel that is built from it."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL
from tests.support.server import paddock, running_server

ROOT = Path(__file__).parents[1]
PUBLISHED = {
    "CMakeLists.txt",
    "LICENSE",
    "README.md",
    "csrc",
    "docs",
    "examples",
    "pyproject.toml",
    "src",
}
LITTER = ("key.txt", "checkpoint-500/config.json", "src/paddock/engine/_kernels.old.so")


def build(kind, source, out, **settings):
    code = f"from scikit_build_core import build; build.build_{kind}({str(out)!r}, {settings})"
    subprocess.run([sys.executable, "-c", code], cwd=source, check=True, capture_output=True)
    (built,) = out.iterdir()
    return built


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A copy of the source, in which someone has worked."""
    folder = tmp_path_factory.mktemp("clone")
    for name in (*PUBLISHED, ".gitignore"):
        if (ROOT / name).is_dir():
            built = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(ROOT / name, folder / name, ignore=built)
        else:
            shutil.copy(ROOT / name, folder)
    for name in LITTER:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("litter")
    return folder


@pytest.fixture(scope="module")
def sdist(clone, tmp_path_factory):
    return build("sdist", clone, tmp_path_factory.mktemp("sdist"))


def test_the_packages_hold_every_file_of_ours_and_no_other(clone, sdist, tmp_path):
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    assert files_in(source) - {"PKG-INFO"} == files_in(clone) - {".gitignore", *LITTER}

    wheel = build("wheel", source, tmp_path / "wheel", **{"wheel.cmake": "false"})
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == files_in(source / "src")
    assert {Path(name).suffix for name in held} > {".html", ".js", ".css", ".jsonl", ".txt"}


@pytest.mark.verify
def test_an_installed_wheel_gives_a_first_answer_and_names_the_extras_that_it_lacks(
    sdist, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # so that nothing can be found in the checkout
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(["env/bin/pip", "wheel", "--quiet", "--no-deps", sdist], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(["env/bin/pip", "install", "--quiet", wheel], check=True)
    program = (os.fspath(tmp_path / "env/bin/paddock"),)
    here = ("--port", 0, "--home", tmp_path / "home")

    assert "No problem found" in paddock("doctor", *here, program=program).stdout
    with running_server(SMOL, home=tmp_path / "home", program=program) as server:
        question = ("What is the capital of France?", "--temperature", 0, "--url", server.url)
        assert "Paris" in paddock("chat", *question, program=program).stdout
    for extra, words in {
        "ray": ("serve", "--runtime", "ray"),
        "kubernetes": ("serve", "--runtime", "kserve"),
        "postgres": ("serve", "--database-url", "postgresql://127.0.0.1/paddock"),
        "torch": ("run", SMOL, "--backend", "transformers"),
    }.items():
        result = paddock(*words, *here, program=program)
        assert (result.returncode, f"[{extra}]" in result.stderr) == (1, True), result.stderr
