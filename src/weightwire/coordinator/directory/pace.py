"""How often clients are told to heartbeat: four times a lease, and in a large fleet twice."""

import threading
import time

_MOST_PER_LEASE, _LEAST_PER_LEASE = 4, 2
_BEATS_PER_SECOND = 200  # A call costs far more than what it does, so their number is the cost.


class Pace:
    def __init__(self, lease: float) -> None:
        self._shortest, self._longest = lease / _MOST_PER_LEASE, lease / _LEAST_PER_LEASE
        self.seconds = self._shortest
        self._lock = threading.Lock()
        self._began, self._beats = time.monotonic(), 0

    def note_beat(self) -> None:
        with self._lock:
            self._beats += 1
            if (elapsed := time.monotonic() - self._began) >= self._shortest:
                clients = self._beats * self.seconds / elapsed
                self.seconds = min(max(clients / _BEATS_PER_SECOND, self._shortest), self._longest)
                self._began, self._beats = self._began + elapsed, 0
