"""The `weightwire` command. Commands import what they need when they run, so `--help` is quick."""

import logging
import os
import signal
import sys

from weightwire.errors import WeightwireError
from weightwire.telemetry import printable


def main() -> None:
    from weightwire.cli.app import app

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("weightwire").addHandler(handler)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    try:
        app(prog_name="weightwire")
    except WeightwireError as error:
        sys.exit(f"error: {printable(str(error))}.")
