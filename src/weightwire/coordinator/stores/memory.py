"""The default store, for one coordinator.

Not SQLite in memory, which gives up the GIL for every row, and so took twice as long over a burst.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from weightwire.coordinator.stores.base import ABSENT, Entry, StoreError
from weightwire.coordinator.stores.table import Table
from weightwire.coordinator.stores.watches import Watches

_SWEEP_SECONDS = 0.1


@dataclass(slots=True)
class _Row:
    entry: Entry
    deadline: float


class MemoryStore:
    lost_at = float("-inf")  # Its content is lost only together with its coordinator.

    def __init__(self) -> None:
        self._lock, self._revisions = threading.Lock(), count(ABSENT + 1)
        self._table: Table[_Row] = Table()
        watches = Watches()
        self.watch, self._wake = watches.watch, watches.wake
        self._closed = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, name="weightwire-store", daemon=True)
        self._sweeper.start()

    @property
    def loose(self) -> "MemoryStore":
        return self

    def get(self, key: str) -> Entry | None:
        now, row = self._now(), self._table.rows.get(key)
        return row.entry if row is not None and row.deadline > now else None

    def list(self, prefix: str) -> Sequence[Entry]:
        with self._lock:
            now = self._now()
            return [row.entry for row in self._table.under(prefix) if row.deadline > now]

    def swap(self, key: str, revision: int | None, value: bytes | None, ttl: float = 0) -> bool:
        with self._lock:
            entry = self.get(key)
            if revision not in (None, ABSENT if entry is None else entry.revision):
                return False
            if value is not None:
                entry = Entry(key, value, next(self._revisions))
                self._table.put(key, _Row(entry, self._now() + ttl))
            elif self._table.pop(key) is None:
                return True
        self._wake(key)
        return True

    def renew(self, key: str, ttl: float) -> bool:
        with self._lock:
            if (entry := self.get(key)) is not None:
                self._table.put(key, _Row(entry, self._now() + ttl))
        return entry is not None

    def close(self) -> None:
        self._closed.set()
        self._sweeper.join()
        self._wake(None)

    def _now(self) -> float:
        if self._closed.is_set():
            raise StoreError("it is closed")
        return time.monotonic()

    def _sweep(self) -> None:
        """Reads already skip what has expired. This frees it, and tells those who watch."""
        while not self._closed.wait(_SWEEP_SECONDS):
            with self._lock:
                due = self._table.pop_due(time.monotonic())
            for key in due:
                self._wake(key)
