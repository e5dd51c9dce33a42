import subprocess
import sys
from pathlib import Path

import pytest

from tests.soak.readings import Reading, growth_faults


def test_a_leak_is_told_from_warming_up():
    warming = [Reading(100 + 20 * min(n, 2), 90, 30, 12, 6, 1, 400) for n in range(12)]
    assert growth_faults(warming) == []
    leaking = [each._replace(front_files=30 + 2 * n) for n, each in enumerate(warming)]
    assert [fault.split()[0] for fault in growth_faults(leaking)] == ["front_files"]


@pytest.mark.verify
def test_a_short_soak_finds_no_fault():
    command = [sys.executable, "-m", "tests.soak", "--minutes", "4"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
