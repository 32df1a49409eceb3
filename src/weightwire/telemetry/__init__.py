"""How a process tells what it is doing: timed operations, metrics and logs."""

from weightwire.telemetry.logs import escape_records, obey_log_format
from weightwire.telemetry.operations import Operation, Stopwatch, progress_listener
from weightwire.telemetry.text import format_bytes, printable
from weightwire.telemetry.vocabulary import Stage

__all__ = ["Operation", "Stage", "Stopwatch", "format_bytes", "printable", "progress_listener"]

escape_records()
obey_log_format()  # Now, for an engine's first process logs without ever connecting.
