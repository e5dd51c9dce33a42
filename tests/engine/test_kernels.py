"""Builds and runs csrc/tests: natively, for Arm under an emulator, and under the sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from paddock.engine import _kernels

pytestmark = pytest.mark.programs

ROOT = Path(__file__).parents[2]


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder, **settings):
    require("cmake")
    settings = {"BUILD_TYPE": "Release", **settings}
    run("cmake", "-S", ROOT, "-B", folder, *(f"-DCMAKE_{k}={v}" for k, v in settings.items()))
    run("cmake", "--build", folder, "--parallel", "4")
    return folder / "kernel_tests"


def passes(*instruction_sets):
    return "".join(f"{name}: ok\n" for name in instruction_sets)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("kernels"))


def test_every_instruction_set_here_matches_the_slow_reference(program):
    assert run(program) == passes(*_kernels.instruction_sets())


def test_the_kernels_pass_when_built_by_clang_as_on_macos(tmp_path):
    require("clang++")
    assert run(build(tmp_path, CXX_COMPILER="clang++")) == passes(*_kernels.instruction_sets())


def test_neon_matches_the_slow_reference_and_older_arm_falls_back(tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    program = build(
        tmp_path,
        SYSTEM_NAME="Linux",
        SYSTEM_PROCESSOR="aarch64",
        CXX_COMPILER="aarch64-linux-gnu-g++",
        EXE_LINKER_FLAGS="-static",
    )
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", program) == passes("neon", "portable")
    assert run("qemu-aarch64", "-cpu", "cortex-a72", program) == passes("portable")


if platform.machine() == "x86_64":

    def test_an_x86_processor_without_avx_never_meets_it(program):
        require("qemu-x86_64")
        assert run("qemu-x86_64", "-cpu", "Nehalem", program) == passes("portable")


@pytest.mark.verify
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_sanitizers_find_nothing(tmp_path, sanitizers):
    flags = f"-O1 -g -fsanitize={sanitizers} -fno-sanitize-recover=all"
    program = build(tmp_path, BUILD_TYPE="None", CXX_FLAGS=flags)
    # The thread sanitizer cannot cope with the address randomisation of recent Linux kernels.
    prefix = ["setarch", "-R"] if shutil.which("setarch") else []
    assert run(*prefix, program) == passes(*_kernels.instruction_sets())
