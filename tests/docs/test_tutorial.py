"""Follows the tutorial as a reader does, and finds the output that the page shows.

Every command that follows a `$` runs as written, in a shell. Only the server's port differs. The
install before them is left to tests/test_packaging.py.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests.docs import manual
from tests.support.server import RunningServer, clean_environment

PAGE = "docs/tutorial.md"
LEFT_OUT = "..."
# What these print depends on the replies that the models happen to write.
UNPREDICTABLE = ("paddock chat", "paddock battle", "paddock leaderboard")
BATTLE = re.compile(r"Reply A\n(.*)\nReply B\n(.*)\nBetter: [^?]*\? $", re.DOTALL)


def steps():
    """Each command, with the lines that the page shows below it."""
    for block in manual.blocks(PAGE):
        for step in re.split(r"(?m)^\$ ", block.text)[1:] if block.language == "console" else ():
            command, *shown = step.splitlines()
            yield command, [line for line in shown if line != LEFT_OUT]


def shape(line):
    """Without its figures, though a name such as checkpoint-30 keeps its own."""
    return re.sub(r"(?<![\w-])\d[\d.,-]*", "0", line).split()


class Terminal:
    def __init__(self, **variables):
        self.variables = variables
        self._remembered = ""

    def start(self, command, **streams):
        return subprocess.Popen(
            ["bash", "-ec", self._remembered + command],
            cwd=manual.ROOT,
            env=clean_environment(**self.variables),
            stderr=subprocess.STDOUT,
            text=True,
            **streams,
        )

    def run(self, command):
        with self.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            is_battle = command.startswith("paddock battle")
            output = vote_for_mara(process) if is_battle else process.communicate()[0]
        assert process.returncode == 0, f"{command}\n{output}"
        if command.startswith(("cd ", "export ")):
            self._remembered += command + "\n"
        return output

    @contextmanager
    def serving(self, command, log):
        with log.open("w") as file, self.start(f"exec {command}", stdout=file) as process:
            try:
                (server := RunningServer(process, log)).wait_for("Stop with Ctrl-C")
                yield server
            finally:
                process.send_signal(signal.SIGINT)


def vote_for_mara(battle):
    output, unanswered = "", ""
    while character := battle.stdout.read(1):
        output, unanswered = output + character, unanswered + character
        if replies := BATTLE.search(unanswered):
            a, b = ("sailor" in reply.lower() for reply in replies.groups())
            print(vote := "t" if a == b else "a" if a else "b", file=battle.stdin, flush=True)
            output, unanswered = f"{output}{vote}\n", ""
    return output


@pytest.mark.verify
def test_the_tutorial_goes_as_the_page_says(tmp_path):
    variables = {"HOME": str(tmp_path), "HF_HUB_CACHE": HF_HUB_CACHE, "PADDOCK_PORT": "0"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    first, second = Terminal(**variables), Terminal(**variables)
    printed = {}
    with ExitStack() as servers:
        for command, shown in steps():
            if command.startswith("paddock serve"):
                server = servers.enter_context(second.serving(command, tmp_path / "server.log"))
                first.variables["PADDOCK_URL"], output = server.url, server.output()
            else:
                output = first.run(command)
            print(f"$ {command}\n{output}", flush=True)
            printed[" ".join(command.split()[:2])] = output
            if not command.startswith(UNPREDICTABLE):
                lines = [shape(line) for line in output.splitlines()]
                assert [line for line in shown if shape(line) not in lines] == []

    assert server.process.returncode == 0
    assert "artifact: reused" in printed["paddock submit"]
    assert printed["paddock chat"].strip()
    assert "You cast 16 votes" in printed["paddock battle"]
    _, leader, other = printed["paddock leaderboard"].splitlines()
    assert (leader.split()[1], other.split()[1]) == ("late_v1", "early_v1")
    assert "num_battles<30" in leader
    assert "mara/checkpoint-30" in (tmp_path / "paddock-tutorial/report.html").read_text()
