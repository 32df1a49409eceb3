"""Rows in memory, by key, by prefix and by deadline. Whoever owns a table locks it."""

import heapq
import time
from bisect import bisect_left, insort
from typing import Generic, Protocol, TypeVar

_LOOK_AGAIN_SECONDS = 60.0  # So that a deleted key's place in the queue does not last for years.


class Expiring(Protocol):
    deadline: float  # Monotonic. It may be put later in place.


_R = TypeVar("_R", bound=Expiring)


class Table(Generic[_R]):
    def __init__(self) -> None:
        self.rows: dict[str, _R] = {}
        self._keys: list[str] = []
        self._queue: list[tuple[float, str]] = []
        self._queued: dict[str, float] = {}

    def put(self, key: str, row: _R) -> None:
        if key not in self.rows:
            insort(self._keys, key)
        self.rows[key] = row
        if key not in self._queued or row.deadline < self._queued[key]:
            self._enqueue(key, row.deadline)

    def pop(self, key: str) -> _R | None:
        if (row := self.rows.pop(key, None)) is not None:
            del self._keys[bisect_left(self._keys, key)]
        return row

    def under(self, prefix: str) -> list[_R]:
        start = bisect_left(self._keys, prefix)
        end = bisect_left(self._keys, True, start, key=lambda key: not key.startswith(prefix))
        return list(map(self.rows.__getitem__, self._keys[start:end]))

    def pop_due(self, horizon: float) -> dict[str, _R]:
        due = {}
        while self._queue and self._queue[0][0] <= horizon:
            when, key = heapq.heappop(self._queue)
            if self._queued.get(key) != when:
                continue
            del self._queued[key]
            if (row := self.rows.get(key)) is None:
                continue
            if row.deadline > horizon:
                self._enqueue(key, row.deadline)
            else:
                due[key] = row
                self.pop(key)
        return due

    def _enqueue(self, key: str, deadline: float) -> None:
        self._queued[key] = when = min(deadline, time.monotonic() + _LOOK_AGAIN_SECONDS)
        heapq.heappush(self._queue, (when, key))
