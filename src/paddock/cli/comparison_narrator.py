"""Tells the person who is waiting for a comparison how long is left."""

import time

from paddock.cli.narration import StageNarrator

LINE_SECONDS = 15.0


class ComparisonNarrator(StageNarrator):
    def __init__(self) -> None:
        super().__init__(stderr=True)
        self._model: str | None = None
        self._next_line = 0.0

    def advance(self, done: int, total: int, model: str, seconds_left: float | None) -> None:
        if model != self._model or time.monotonic() >= self._next_line:
            self._model, self._next_line = model, time.monotonic() + LINE_SECONDS
            left = "timing it" if seconds_left is None else f"ETA {_span(seconds_left)}"
            self.say(f"{done} of {total} conversations done, {left}. Running {model}")


def _span(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"
