"""The real `paddock run` or `paddock serve`, on a free port."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.forked import ForkedCommand

PADDOCK = (sys.executable, "-m", "paddock")
# The same, but it trusts a judge that fails its check, so that a tiny random model can be one.
WITH_ANY_JUDGE = (
    *(sys.executable, "-c"),
    "from paddock.spec import judging; judging.MIN_AUC = 0; import paddock.__main__",
)
# The same, as a fork, which spares it the imports. `--fork-servers` makes it the usual way.
FORKED = ("paddock",)
usual_program = PADDOCK
PATIENCE_SECONDS = 900  # a first start may download and quantize
# The default judge is gigabytes, so a test that wants a safety score names its own.
_THRIFT = {"PADDOCK_STRESS_REQUESTS": "1", "PADDOCK_JUDGE": "/no-judge"}
_THRIFT["PADDOCK_SANITY_CHECK"] = "false"  # tiny random models would be flagged, and not promoted
SIDE_BY_SIDE = "PYTEST_XDIST_WORKER" in os.environ
if SIDE_BY_SIDE:  # or threads would spin, waiting for a core that another test has
    _THRIFT["PADDOCK_THREADS"] = "1"


@dataclass
class RunningServer:
    process: subprocess.Popen | ForkedCommand
    log: Path

    @property
    def url(self):
        return self.wait_for(r"Listening on (http://\S+)")[1]

    def output(self):
        """Standard output and standard error so far."""
        return self.log.read_text(errors="replace")

    def wait_for(self, pattern):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            ended = self.process.poll() is not None
            if match := re.search(pattern, self.output()):
                return match
            if ended or time.monotonic() > deadline:
                raise AssertionError(f"The server never printed {pattern!r}:\n{self.output()}")
            time.sleep(0.05)


def clean_environment(**extra):
    """This process's environment without the developer's own Paddock settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PADDOCK_")}
    return kept | extra


def paddock(*words, program=PADDOCK, **variables):
    """Runs a command that ends by itself."""
    return subprocess.run(
        [*map(str, program), *map(str, words)],
        env=clean_environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


def _start(program, words, variables, log):
    with log.open("wb") as output:
        if program is FORKED:
            return ForkedCommand(words, variables, log)
        return subprocess.Popen(
            [*map(str, program), *words],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=variables,
            process_group=0,
        )


@contextmanager
def starting_server(model, *flags, home, api_key=None, env=None, program=None):
    """Start a server and do not wait for it. Its stress check is one request, to save time.

    With None for `model`, it is `paddock serve`.
    """
    with tempfile.TemporaryDirectory() as scratch:
        verb = ["serve"] if model is None else ["run", model]
        words = [*verb, "--port", 0, "--home", home, *flags]
        if api_key is not None:
            key_file = Path(scratch, "key")
            key_file.write_text(api_key + "\n")
            words += ["--api-key-file", key_file]
        log = Path(scratch, "output")
        variables = clean_environment(**_THRIFT | (env or {}))
        process = _start(program or usual_program, list(map(str, words)), variables, log)
        try:
            yield RunningServer(process, log)
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(60)
            finally:
                process.kill()
                process.wait()


@contextmanager
def running_server(model, *flags, **how):
    """Start a server and wait until every model serves."""
    with starting_server(model, *flags, **how) as server:
        server.wait_for(r"(?m)^Ready\b")
        yield server
