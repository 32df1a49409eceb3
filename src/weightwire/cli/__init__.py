"""The `weightwire` command. Commands import what they need when they run, so `--help` is quick."""

import errno
import io
import logging
import os
import signal
import sys
import threading

from weightwire.aliases import value_of
from weightwire.errors import WeightwireError
from weightwire.telemetry import printable
from weightwire.telemetry.logs import escape_records, is_json, json_handler, tell


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    try:
        _prepare_output()
        from weightwire.cli.app import app

        app(prog_name="weightwire")
    except KeyboardInterrupt:
        sys.exit(130)
    except (WeightwireError, OSError) as error:
        if not is_json():
            sys.exit(f"error: {printable(_explained(error))}.")
        tell(logging.ERROR, f"{_explained(error)}.", outcome=type(error).__name__)
        sys.exit(1)


def _explained(error: WeightwireError | OSError) -> str:
    """The system's own errors name no way out, and any step may run out of descriptors."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = error.strerror + (f": {error.filename!r}" if error.filename else "")
    if os.strerror(errno.EMFILE) in text:
        return f"{text}. Raise the limit on open files, with `ulimit -n`"
    if isinstance(error, FileNotFoundError) and not error.filename and not _has_working_folder():
        return "The working folder has been removed: change to another"
    return text


def _has_working_folder() -> bool:
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False


def _prepare_output() -> None:
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115  It may have been closed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if is_json():
        logging.getLogger().addHandler(json_handler)
    else:
        logging.getLogger("weightwire").addHandler(logging.StreamHandler())
    _log_the_rest()
    if (level := value_of("MODEL_EXPRESS_LOG_LEVEL")) is not None:
        logging.getLogger("weightwire").setLevel(level)
        return
    for module in ("discovery.heartbeat", "serving.admission"):  # A seed's retirement and draining.
        logging.getLogger(f"weightwire.transfer.{module}").setLevel(logging.INFO)


def _log_the_rest() -> None:
    """A command owns its process, so libraries' lines and crashes get the same treatment."""
    escape_records(of_libraries=True)
    logging.captureWarnings(is_json())

    def crash(error: BaseException | None) -> None:
        if not isinstance(error, SystemExit):
            tell(logging.CRITICAL, "An error was not handled.", error)

    sys.excepthook = lambda kind, error, traceback: crash(error)
    threading.excepthook = lambda failure: crash(failure.exc_value)
