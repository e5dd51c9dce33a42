"""A child process's side of the pipes to the process that started it.

Standard input brings one line of JSON, the order, and then stays open for as long as the child
may live. Standard output takes JSON lines back. Standard error takes logs and stray output.
"""

import faulthandler
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from paddock import environment
from paddock.errors import OutOfMemoryError, PaddockError


class Parent:
    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's print is not a reply
        self._lock = threading.Lock()
        self._cleanups: list[Callable[[], None]] = []
        line = sys.stdin.buffer.readline()
        if not line.endswith(b"\n"):
            self._end()
        message = json.loads(line)
        self.order: dict[str, Any] = message["order"]
        self.log_level = message["log_level"]
        threading.Thread(target=self._end_with_parent, name="lifeline", daemon=True).start()

    def send(self, **message: object) -> None:
        with self._lock:
            self._replies.write(json.dumps(message) + "\n")
            self._replies.flush()

    def before_ending(self, cleanup: Callable[[], None]) -> None:
        """It runs when the parent stops this process, or dies."""
        self._cleanups.append(cleanup)

    def _end_with_parent(self) -> None:
        # The kernel closes the pipe however the parent ends, on Linux and macOS alike.
        while os.read(sys.stdin.fileno(), 1):
            pass
        self._end()

    def _end(self) -> NoReturn:
        try:
            for cleanup in self._cleanups:
                cleanup()
            descendants = psutil.Process().children(recursive=True)
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(descendants, timeout=0.5)  # a container may have nobody to reap them
        finally:
            os._exit(0)


def run_child(work: Callable[[Parent], None]) -> NoReturn:
    """The whole life of a child process. Import what is slow to load inside `work`."""
    faulthandler.enable()
    environment.collect_garbage_rarely()
    parent = Parent()
    from paddock.telemetry import configure_logging

    configure_logging(parent.log_level, "json")
    try:
        work(parent)
    except PaddockError as error:
        parent.send(error=error.to_wire())
    except MemoryError:
        message = "The machine ran out of memory. Close other programs, or use a smaller model."
        parent.send(error=OutOfMemoryError(message).to_wire())
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)  # a library's threads must not keep a finished child alive
