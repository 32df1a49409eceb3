"""The `weightwire` command. Commands import what they need when they run, so `--help` is quick."""

import io
import logging
import os
import signal
import sys

from weightwire.aliases import value_of
from weightwire.errors import WeightwireError
from weightwire.telemetry import printable


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    try:
        _prepare_output()
        from weightwire.cli.app import app

        app(prog_name="weightwire")
    except KeyboardInterrupt:
        sys.exit(130)
    except (WeightwireError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}.")


def _prepare_output() -> None:
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115  It may have been closed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("weightwire").addHandler(logging.StreamHandler())
    if (level := value_of("MODEL_EXPRESS_LOG_LEVEL")) is not None:
        logging.getLogger("weightwire").setLevel(level)
        return
    for module in ("presence", "door"):  # They tell of a seed's retirement, and of its draining.
        logging.getLogger(f"weightwire.transfer.{module}").setLevel(logging.INFO)
