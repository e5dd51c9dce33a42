"""What commands tell the person who is waiting for them.

Progress is a bar on a terminal, and occasional plain lines anywhere else.
"""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import rich.progress
import typer
from rich.console import Console
from rich.filesize import decimal

from paddock.cli.console import INTERRUPTED, note
from paddock.spec.progress import Forecast, JobEvent, Progress, describe_wait
from paddock.spec.records import LogLevel, SubmissionRecord
from paddock.telemetry import printable

if TYPE_CHECKING:
    from paddock.settings import Settings

_PROGRESS_LINE_SECONDS = 5.0
_COMPARISON_LINE_SECONDS = 15.0
_LONG_SECONDS = 600.0
_DEFAULT_URL = "http://127.0.0.1:8000"
_STYLES = {"WARNING": "yellow", "ERROR": "red"}


@dataclass
class _Task:
    forecast: Forecast = field(default_factory=Forecast)
    last: Progress | None = None
    bar: rich.progress.TaskID | None = None
    next_line: float = 0.0  # when a plain line is next due
    is_finished: bool = False


class ProgressDisplay:
    """Tasks may overlap. Each leaves one line behind when it is done."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("  {task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[amount]}"),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_interactive,
        )
        self._tasks: dict[str, _Task] = {}

    def update(self, progress: Progress) -> None:
        name, task = progress.task, self._tasks.setdefault(progress.task, _Task())
        if task.is_finished or progress == task.last:
            return
        task.last = progress
        if progress.seconds_left is None:
            progress = task.forecast.add_to(progress)
        amount = describe_progress(progress)
        if progress.done >= progress.total:
            self._drop(name)
            self._tasks[name] = _Task(is_finished=True)
            self._console.print(f"  {name}: {amount}")
        elif self._console.is_interactive:
            if task.bar is None:
                task.bar = self._bars.add_task(name, amount=amount)
                self._bars.start()
            self._bars.update(
                task.bar, completed=progress.done, total=progress.total, amount=amount
            )
        elif time.monotonic() >= task.next_line:
            task.next_line = time.monotonic() + _PROGRESS_LINE_SECONDS
            self._console.print(f"  {name}: {amount}")

    def show_only(self, running: Sequence[Progress]) -> None:
        """For one who polls, and may never see a task's end."""
        for name in self._tasks.keys() - {progress.task for progress in running}:
            self._drop(name)
        for progress in running:
            self.update(progress)

    def clear(self) -> None:
        """Remove any bars, and let the next model use the same task names."""
        self.show_only([])
        if self._bars.live.is_started:
            self._bars.stop()

    def _drop(self, name: str) -> None:
        if (bar := self._tasks.pop(name).bar) is not None:
            self._bars.remove_task(bar)


def describe_progress(progress: Progress) -> str:
    show = decimal if progress.unit == "bytes" else str
    wait = "" if progress.seconds_left is None else f", {describe_wait(progress.seconds_left)}"
    return f"{show(progress.done)} of {show(progress.total)}{wait}"


class _Terminal(Console):
    """A closed pipe, or a log file on a full disk, is no reason to stop serving."""

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def print(self, *objects: Any, **options: Any) -> None:
        with suppress(OSError):
            super().print(*objects, **options)


class StageNarrator:
    _levels: tuple[LogLevel, ...] = ("INFO", "WARNING", "ERROR")  # of the entries that are shown

    def __init__(self, *, stderr: bool = False) -> None:
        self._console = _Terminal(
            stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._display = ProgressDisplay(self._console)
        self._watched: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._display.clear()

    def watch(self, record: SubmissionRecord) -> None:
        """Shows a record whose `logs` are the entries that are new."""
        if record.submission_id != self._watched:
            self._watched = record.submission_id
            self._display.clear()
            self.say(self._heading(record), "bold")
        for entry in record.logs:
            if entry.level in self._levels:
                self.say(f"  {entry.entry}", _STYLES.get(entry.level))
        running = [each.progress for each in record.stages if each.status == "running"]
        self._display.show_only([progress for progress in running if progress])

    def progress(self, event: JobEvent) -> None:
        if isinstance(event, Progress):
            self._display.update(event)

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

    def _heading(self, record: SubmissionRecord) -> str:
        return f"{record.model_repo or 'Blend'} is {record.submission_id}"


@contextmanager
def following(*, stop_with: str) -> Iterator[StageNarrator]:
    """For work on a server, which Ctrl-C does not stop."""
    try:
        with StageNarrator(stderr=True) as narrator:
            yield narrator
    except KeyboardInterrupt:
        note(f"\nThe server goes on with it. To stop it: {stop_with}")
        raise typer.Exit(INTERRUPTED) from None


class ServerNarrator(StageNarrator):
    def __init__(self, settings: "Settings") -> None:
        super().__init__()
        self._settings = settings

    def listening(self, url: str) -> None:
        self.say(f"Listening on {url}")
        self.say(f"Home folder: {self._settings.home}")

    def ready(self, url: str, models: Sequence[str], *, can_chat: bool) -> None:
        url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        command = "paddock chat" if models and can_chat else "paddock submit MODEL"
        command += "" if url == _DEFAULT_URL else f" --url {shlex.quote(url)}"
        if (key_file := self._settings.api_key_file) is not None:
            command = f'PADDOCK_API_KEY="$(cat {shlex.quote(str(key_file))})" {command}'
        self._display.clear()
        self.say(f"Ready: serving {', '.join(models) or 'submissions'} at {url}", "bold green")
        self.say(f"  In a browser: {url}/ui")
        self.say(f"  From another terminal: {command}")
        self.say(f'  OpenAI clients: base_url="{url}/v1", model="{"default" if models else "ID"}"')
        self.say("  Stop with Ctrl-C.")

    def draining(self, requests: int) -> None:
        self._display.clear()
        if requests:
            self.say(
                f"Stopping: waiting up to {self._settings.drain_seconds:g} s for {requests} "
                f"request{'s' * (requests > 1)}. A second Ctrl-C stops at once."
            )
        else:
            self.say("Stopping.")


class ComparisonNarrator(StageNarrator):
    """No other command can reach its submissions, so their ids and routine logs are left out."""

    _levels = ("WARNING", "ERROR")

    def __init__(self, *, has_deadline: bool) -> None:
        super().__init__(stderr=True)
        self._may_advise = not has_deadline
        self._next_line = 0.0

    def advance(self, done: int, total: int, model: str, seconds_left: float | None) -> None:
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _COMPARISON_LINE_SECONDS
            self._display.clear()
            left = "timing it" if seconds_left is None else describe_wait(seconds_left)
            self.say(f"{done} of {total} conversations done, {left}. Running {model}")
        if self._may_advise and (seconds_left or 0) > _LONG_SECONDS:
            self._may_advise = False
            self.say("For an earlier answer, press Ctrl-C and add --time 10m. No work is lost.")

    def _heading(self, record: SubmissionRecord) -> str:
        return f"Preparing {record.model_repo or 'a blend'}"
