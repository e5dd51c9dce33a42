import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from paddock.cli.narration import (
    ComparisonNarrator,
    ProgressDisplay,
    StageNarrator,
    describe_progress,
)
from paddock.spec.progress import Forecast, Progress
from paddock.spec.records import LogEntry, SubmissionRecord


@pytest.fixture(autouse=True)
def _an_ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")


def show(*, terminal, models=1):
    output = io.StringIO()
    display = ProgressDisplay(Console(file=output, force_terminal=terminal, highlight=False))
    for _ in range(models):
        for done in (0, 1, 2, 2):
            display.update(Progress(task="download", done=done * 10**6, total=2e6, unit="bytes"))
        display.clear()
    return output.getvalue()


def test_a_file_gets_a_few_plain_lines_for_each_model():
    lines = ["  download: 0 bytes of 2.0 MB", "  download: 2.0 MB of 2.0 MB"]
    assert show(terminal=False, models=2).splitlines() == lines * 2


def test_a_terminal_gets_a_bar_and_its_cursor_back():
    output = show(terminal=True)
    assert "━" in output
    assert output.count("download: 2.0 MB of 2.0 MB") == 1
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")


def test_a_comparison_shows_only_the_troubles_in_a_log_that_a_submission_shows_whole(capsys):
    entries = {"DEBUG": "plan", "INFO": "began", "WARNING": "odd", "ERROR": "failed"}
    logs = [LogEntry.model_construct(level=level, entry=text) for level, text in entries.items()]
    record = SubmissionRecord.model_construct(
        submission_id="a_v1", model_repo="org/a", logs=logs, stages=()
    )
    with StageNarrator() as submission, ComparisonNarrator(has_deadline=False) as comparison:
        submission.watch(record)
        comparison.watch(record)
    printed = capsys.readouterr()
    assert printed.out.splitlines() == ["org/a is a_v1", "  began", "  odd", "  failed"]
    assert printed.err.splitlines() == ["Preparing org/a", "  odd", "  failed"]


def test_a_comparison_does_not_print_a_line_at_every_change_of_model(capsys, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("paddock.cli.narration.time", clock)
    with ComparisonNarrator(has_deadline=False) as narrator:
        for done, model in enumerate("abcab"):
            now = 100 + 5 * done
            narrator.advance(done, 5, model, None)
    assert [line[:6] for line in capsys.readouterr().err.splitlines()] == ["0 of 5", "3 of 5"]


def test_a_forecast_goes_by_the_pace_since_the_work_resumed():
    reports = [(0, 40), (1, 41), (600, 44), (3540, 99), (3600, 100), (9000, 0), (9010, 50)]
    forecast = Forecast(iter(at for at, _ in reports).__next__)
    forecasts = (forecast.add_to(Progress(task="battles", done=n, total=100)) for _, n in reports)
    assert list(map(describe_progress, forecasts)) == [
        "40 of 100",
        "41 of 100",
        "44 of 100, about 2 h 20 min left",
        "99 of 100, about 1 min left",
        "100 of 100",
        "0 of 100",
        "50 of 100, about 10 s left",
    ]
