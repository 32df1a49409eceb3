"""One limit on the rate of all that a client sends."""

import threading
import time
from collections.abc import Iterator

import numpy as np

from weightwire.layout.columns import Ints
from weightwire.memory import syscalls

# Connections take turns this long, so that with a few hundred each still hears from us in time.
_TURN_SECONDS = 0.02


class Throttle:
    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._booked_until = 0.0

    def pace(self, runs: Ints) -> Iterator[Ints]:
        """The runs in parts, each once it may be sent."""
        while len(runs):
            part = _first(runs, int(self._rate * _TURN_SECONDS))
            nbytes = syscalls.total(part)
            with self._lock:
                now = time.monotonic()
                # Idle time earns one turn, which makes up for oversleeping, and no more.
                self._booked_until = max(self._booked_until, now - _TURN_SECONDS)
                self._booked_until += nbytes / self._rate
                wait = self._booked_until - now
            time.sleep(max(wait, 0))
            yield part
            runs = syscalls.skip(runs, nbytes)


def _first(runs: Ints, nbytes: int) -> Ints:
    ends = np.cumsum(runs[:, 1])
    part = runs[: int(np.searchsorted(ends, nbytes)) + 1].copy()
    part[-1, 1] -= max(ends[len(part) - 1] - nbytes, 0)
    return part
