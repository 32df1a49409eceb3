"""Log lines that no user's text can forge, and the `log_format` setting."""

import json
import logging
import os
import sys
import time
from contextlib import suppress
from typing import Any

from weightwire.telemetry.text import printable

_ours = logging.getLogger("weightwire")


class _JsonHandler(logging.Handler):
    """Writes beneath `sys.stderr`, which engines wrap to put a prefix on each line."""

    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        line = {
            "time": f"{second}.{int(record.msecs):03d}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info and record.exc_info[0] is not None:
            line["exception"] = logging.Formatter().formatException(record.exc_info)
        return json.dumps(line | getattr(record, "weightwire", {}))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if (stream := sys.__stderr__) is not None:
                # In one piece, as the ranks of an engine share the pipe.
                stream.buffer.write(f"{self.format(record)}\n".encode())
                stream.buffer.flush()
        except (OSError, TypeError, ValueError):
            self.handleError(record)


json_handler = _JsonHandler()


def obey_log_format(argument: object = None) -> None:
    """For the whole process. As JSON, our lines do not also go to the program's handlers."""
    if argument is None and not any(name.endswith("_LOG_FORMAT") for name in os.environ):
        return  # It runs on import, where the settings would slow a plug-in or `--help`.
    from weightwire.settings import choose

    chosen = choose({"log_format": argument}).values.get("log_format")
    if chosen == "json" and not is_json():
        _ours.addHandler(json_handler)
        _ours.propagate = False
        if not _ours.level:
            _ours.setLevel(min(_ours.getEffectiveLevel(), logging.INFO))
    elif chosen == "text" and is_json():
        _ours.removeHandler(json_handler)
        _ours.propagate = True


def is_json() -> bool:
    return json_handler in _ours.handlers


def escape_records(*, of_libraries: bool = False) -> None:
    """Where records are made, because the handlers are the program's own.

    A filter would have to be on each of our loggers, since none is inherited.
    """
    make = logging.getLogRecordFactory()

    def make_escaped(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make(*arguments, **keywords)
        if of_libraries != (str(record.name).partition(".")[0] == _ours.name):
            _escape(record)
        return record

    logging.setLogRecordFactory(make_escaped)


def _escape(record: logging.LogRecord) -> None:
    with suppress(TypeError, ValueError, KeyError):  # A handler reports arguments that do not fit.
        if not (message := record.getMessage()).isprintable():
            record.msg, record.args = printable(message), ()
    if record.exc_info:  # Formatters use this text, if there is one.
        lines = logging.Formatter().formatException(record.exc_info).split("\n")
        record.exc_text = "\n".join(f"  | {printable(line)}" for line in lines)


def tell(level: int, message: str, cause: BaseException | None = None, **facts: str) -> None:
    """What a command would print on standard error, and so whatever level is being logged."""
    logger, extra = _ours.getChild("cli"), {"weightwire": facts}
    trace = None if cause is None else (type(cause), cause, cause.__traceback__)
    logger.handle(logger.makeRecord(logger.name, level, "", 0, message, (), trace, extra=extra))
