import json
import logging

import pytest

from paddock.telemetry import configure_logging, get_logger, request_id

log = get_logger("paddock.test")


@pytest.fixture(autouse=True)
def _restore_logging(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    logging.getLogger("paddock").setLevel(logging.NOTSET)
    logging.captureWarnings(False)


def test_json_lines_carry_the_request_id_and_respect_the_level(capsys):
    configure_logging("info", "json")
    token = request_id.set("req-7")
    log.debug("too fine")
    log.info("served", status=200)
    logging.getLogger("library").info("too chatty")
    logging.getLogger("library").warning("%d retries", 3)
    request_id.reset(token)
    ours, theirs = map(json.loads, capsys.readouterr().err.splitlines())
    assert ours.pop("timestamp").endswith("Z")
    assert ours == {
        "event": "served",
        "status": 200,
        "level": "info",
        "logger": "paddock.test",
        "request_id": "req-7",
    }
    assert (theirs["event"], theirs["request_id"]) == ("3 retries", "req-7")


@pytest.mark.parametrize("style", ["console", "json"])
def test_private_fields_and_exception_messages_are_left_out(capsys, style):
    configure_logging("info", style)
    private = "confi" + "dential"
    try:
        raise ValueError(private)
    except ValueError:
        log.exception("failed", prompt=private, api_key=private)
        logging.getLogger("library").exception("failed")
    output = capsys.readouterr().err
    assert private not in output
    assert output.count("test_telemetry.py") == 2
    assert "ValueError" in output


def test_text_can_neither_drive_the_terminal_nor_forge_a_line(capsys):
    configure_logging("info", "console")
    log.info("a\x1b[2J\nb", path="/x\x1b]0;title\x07", other="one\ntwo\rthree")
    output = capsys.readouterr().err
    assert output.removesuffix("\n").isprintable()
    assert "title" in output
