"""How an operation's time and progress are measured and shown."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Stage = Literal["discovery", "handshake", "planning", "wire", "apply", "digests", "publication"]
ProgressListener = Callable[[int, int], None]

progress_listener: ContextVar[ProgressListener | None] = ContextVar("progress", default=None)
"""Called with the bytes done and the bytes wanted, from the threads of a pull that starts here."""


class Stopwatch:
    """Charges each moment to exactly one stage, so that the stages add up to the whole."""

    def __init__(self, first: Stage) -> None:
        self._seconds: dict[str, float] = {}
        self._stage = first
        self._since = time.perf_counter()

    def switch(self, stage: Stage) -> None:
        now = time.perf_counter()
        self._seconds[self._stage] = self._seconds.get(self._stage, 0.0) + now - self._since
        self._stage, self._since = stage, now

    @contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        outer = self._stage
        self.switch(stage)
        try:
            yield
        finally:
            self.switch(outer)

    def read(self) -> dict[str, float]:
        self.switch(self._stage)
        return dict(self._seconds)


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return (
                f"{count / size:.2f} {unit}" if count < 10 * size else f"{count / size:.0f} {unit}"
            )
    return f"{count:.0f} B"


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot forge a line or drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
