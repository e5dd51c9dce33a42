"""A child process, seen from the front. `replica.parent` is the other side."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from paddock.errors import ConfigurationError, OutOfMemoryError, PaddockError
from paddock.telemetry import get_logger

KEPT_OUTPUT_LINES = 40
_MAX_KEPT_LINE = 500
_MAX_LINE_BYTES = 16 << 20
_STOP_SECONDS = 1.0
_STRAGGLER_SECONDS = 5.0
_LEVELS = logging.getLevelNamesMapping()

log = get_logger(__name__)


class Child:
    def __init__(self, label: str, process: asyncio.subprocess.Process) -> None:
        self.label = label
        self.pid = process.pid
        self._process = process
        self._output: deque[str] = deque(maxlen=KEPT_OUTPUT_LINES)
        self._replies: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._life = asyncio.create_task(self._follow())

    @classmethod
    async def start(
        cls, label: str, module: str, environment: Mapping[str, str], *arguments: str
    ) -> "Child":
        """It waits for its `order`."""
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", module),  # -P: import nothing from the cwd
                *arguments,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env=environment,
                limit=_MAX_LINE_BYTES,
                process_group=0,  # Ctrl-C reaches the front alone, which drains first
            )
        except OSError as error:
            raise ConfigurationError(
                f"Could not start {label}: {error.strerror}. Check the machine's free memory and "
                "its limits on processes and open files."
            ) from error
        return cls(label, process)

    def order(self, order: Mapping[str, object]) -> None:
        """Once. It travels over a pipe, so its secrets are in no process list."""
        assert self._process.stdin is not None
        level = logging.getLevelName(logging.getLogger("paddock").getEffectiveLevel())
        message = json.dumps({"order": order, "log_level": level})
        self._process.stdin.write(message.encode() + b"\n")

    @property
    def last_output(self) -> str:
        return "\n".join(self._output)

    async def receive(self) -> dict[str, Any]:
        """The child's next message. Raises the error that it sent, or says how it died."""
        line = await self._replies.get()
        if line is None:
            raise self._death(await self.wait())
        message: dict[str, Any] = json.loads(line)
        if "error" in message:
            raise PaddockError.from_wire(message["error"])
        return message

    async def wait(self) -> str:
        """Wait for the end, and describe it."""
        status = await asyncio.shield(self._life)
        if status >= 0:
            return f"exited with status {status}"
        try:
            return f"was ended by {signal.Signals(-status).name}"
        except ValueError:
            return f"was ended by signal {-status}"

    async def stop(self) -> None:
        """Closing its input ends a child as the front's death would. A stuck one is killed."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            await asyncio.wait([self._life], timeout=_STOP_SECONDS)
        finally:
            if not self._life.done():
                self._kill_group()
            await self.wait()  # when cancelled too: its memory is free only once it has ended

    async def _follow(self) -> int:
        assert self._process.stdout is not None
        relay = asyncio.create_task(self._relay_output())
        while (line := await self._process.stdout.readline()).endswith(b"\n"):
            self._replies.put_nowait(line)
        self._replies.put_nowait(None)
        # `Process.wait` also waits for standard error, which the child's own children may hold.
        while self._process.returncode is None:
            await asyncio.sleep(0.01)
        self._kill_group()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                await relay
                await self._process.wait()
        return self._process.returncode

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # it has ended already
            os.killpg(self.pid, signal.SIGKILL)

    def _death(self, how: str) -> PaddockError:
        if self._process.returncode == -signal.SIGKILL:
            return OutOfMemoryError(
                f"The process of {self.label} {how}, which most often means that the machine ran "
                "out of memory. Close other programs, or use a smaller model."
            )
        log.error("child process died", child=self.label, how=how, last_output=self.last_output)
        last_line = f" Its last output was: {self._output[-1]}" if self._output else ""
        return PaddockError(f"The process of {self.label} {how}.{last_line}")

    async def _relay_output(self) -> None:
        assert self._process.stderr is not None
        while True:
            try:
                raw = await self._process.stderr.readline()
            except ValueError:  # a line past the limit, which the reader has dropped
                continue
            if not raw:
                return
            if line := raw.decode(errors="replace").rstrip():
                self._output.append(line[:_MAX_KEPT_LINE])
                self._log(line)

    def _log(self, line: str) -> None:
        """Log the child's records as our own, so that one process formats and writes them all."""
        try:
            fields = json.loads(line)
            level, event = _LEVELS[fields.pop("level").upper()], fields.pop("event")
            logger = get_logger(fields.pop("logger"))
        except (ValueError, KeyError, TypeError, AttributeError):
            log.debug("child output", child=self.label, line=line[:_MAX_KEPT_LINE])
        else:
            logger.log(level, event, **{**fields, "child": self.label})
