"""Structured logs, with request ids and without prompt text or keys."""

import logging
import re
import sys
import traceback
from contextvars import ContextVar
from typing import Any, Literal

import structlog
from structlog.typing import EventDict, Processor

LogFormat = Literal["console", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_PRIVATE_FIELDS = frozenset(
    {"api_key", "authorization", "secret", "token", "prompt", "messages", "state", "text"}
)
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    """A logger that takes an event and named fields: `log.info("replica ready", pid=7)`."""
    return structlog.stdlib.BoundLogger(
        logging.getLogger(name),
        [structlog.stdlib.filter_by_level, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        {},
    )


def configure_logging(level: LogLevel = "info", style: LogFormat = "console") -> None:
    """Send our logs, and other libraries' warnings, to standard error."""
    as_json = style == "json"
    processors: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name if as_json else _escape_for_terminal,
        structlog.processors.TimeStamper("iso" if as_json else "%H:%M:%S", utc=as_json),
        _add_request_id,
        _hide_private_text,
        structlog.stdlib.ProcessorFormatter.remove_processors_meta,
        structlog.processors.JSONRenderer()
        if as_json
        else structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(),
            pad_event_to=0,
            sort_keys=False,
            exception_formatter=structlog.dev.plain_traceback,
        ),
    ]
    handler = _CurrentStderr()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=processors))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("paddock").setLevel(level.upper())
    logging.captureWarnings(True)


def printable(text: str) -> str:
    """Spell out what a terminal would obey or could not show. Tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _CurrentStderr(logging.Handler):
    """Looks the stream up for each line, because a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except OSError:
            pass  # a full disk or a closed pipe must not fail the request being logged
        except Exception:
            self.handleError(record)


def _add_request_id(_logger: Any, _method: str, event: EventDict) -> EventDict:
    if (current := request_id.get()) is not None:
        event.setdefault("request_id", current)
    return event


def _hide_private_text(_logger: Any, _method: str, event: EventDict) -> EventDict:
    for name in _PRIVATE_FIELDS.intersection(event):
        event[name] = "[hidden]"
    if (error := _exception_of(event.pop("exc_info", None))) is not None:
        # An exception's message may quote its input, so only the kind and the stack are kept.
        stack = "".join(traceback.format_tb(error.__traceback__))
        detail = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
        event["exception"] = f"{stack}{type(error).__qualname__}{detail}"
    return event


def _exception_of(exc_info: object) -> BaseException | None:
    if exc_info is True:
        return sys.exception()
    error = exc_info[1] if isinstance(exc_info, tuple) else exc_info
    return error if isinstance(error, BaseException) else None


def _escape_for_terminal(_logger: Any, _method: str, event: EventDict) -> EventDict:
    event["event"] = str(event["event"]).strip().replace("\n", "\\n")
    return {
        name: printable(value) if isinstance(value, str) else value for name, value in event.items()
    }
