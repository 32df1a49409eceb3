"""What commands print: results on standard output, and progress on standard error."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import progress
from rich.cells import cell_len
from rich.console import Console

from weightwire.telemetry import format_bytes, printable, progress_listener
from weightwire.telemetry.logs import is_json, tell


def say(text: str) -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    if is_json():
        tell(logging.INFO, text)
    else:
        print(printable(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """Plain columns that are never wrapped or cut, so that names can be copied and searched for."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        say("  ".join(padded).rstrip())


@contextmanager
def showing_progress(label: str) -> Iterator[None]:
    """Show the pulls that start inside: a bar on a terminal, elsewhere a line for each quarter."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    task = bar.add_task(printable(label))
    quarters = 0

    def draw(done: int, total: int) -> None:
        bar.start()  # Only now, so that warnings before this stand alone.
        bar.update(task, completed=done, total=total)

    def write(done: int, total: int) -> None:
        nonlocal quarters
        if quarters < (quarters := max(quarters, 4 * done // total)):
            note(f"{label}: {format_bytes(done)} of {format_bytes(total)}")

    previous = progress_listener.set(draw if sys.stderr.isatty() and not is_json() else write)
    try:
        yield
    finally:
        progress_listener.reset(previous)
        if bar.live.is_started:
            bar.stop()
