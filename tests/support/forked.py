"""Runs the `paddock` command in a fork of a process that has already imported the server.

Those imports take about three seconds, which is most of what a tiny model's server costs. The fork
has its own variables, output and process group, and starts its jobs and replicas as usual.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress

_CONTEXT = multiprocessing.get_context("forkserver")
_IMPORTED = [__name__, "paddock.cli.main", "paddock.server.front"]


class ForkedCommand:
    """Has those parts of `subprocess.Popen` that tests use."""

    def __init__(self, words, variables, log):
        _CONTEXT.set_forkserver_preload(_IMPORTED)
        self._words = words
        self._process = _CONTEXT.Process(target=_run, args=(words, variables, log))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._words, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):  # it ended just now
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(words, variables, log):
    from paddock.cli.main import main

    os.setpgid(0, 0)
    with log.open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = ["paddock", *words]
    main()
