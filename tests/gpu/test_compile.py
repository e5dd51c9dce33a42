"""Triton compiles for a card without one being there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from paddock.engine.gpu import kernels

pytestmark = pytest.mark.programs

ROOT = Path(__file__).parents[2]
SOURCES = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
# What is left are the functions that kernels call.
KERNELS = {
    name for name in re.findall(r"(?m)^def (\w+)", SOURCES) if SOURCES.count(f" {name}(") == 1
}


@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize("launches", ["some", pytest.param("all", marks=pytest.mark.verify)])
def test_every_kernel_compiles_within_the_cards_shared_memory(capability, launches):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), launches]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert {each["name"] for each in built} == KERNELS
    assert [each for each in built if each["shared"] > each["limit"] or not each["cubin"]] == []
    assert all(each["tensor cores"] for each in built if each["name"] in ("multiply", "attend"))
