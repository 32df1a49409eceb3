"""Loose keys live only in the coordinators' memory, and travel in their pulses."""

import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count

from weightwire.coordinator.stores.base import ABSENT, Entry
from weightwire.coordinator.stores.mirrored.formats import LooseWrite
from weightwire.coordinator.stores.mirrored.presence import Presence
from weightwire.coordinator.stores.table import Table
from weightwire.coordinator.stores.watches import Watches

_BATCH_BYTES = 256 << 10  # A key that is larger than this stays with its coordinator.
_BYTES_PER_WRITE = 16


@dataclass(slots=True)
class _Row:
    entry: Entry
    deadline: float
    owner: str  # The coordinator that tells newcomers of it.


class LooseStore:
    lost_at = float("-inf")  # The server never had them.

    def __init__(self, presence: Presence, watches: Watches) -> None:
        self._check, self.watch, self._wake = presence.check, watches.watch, watches.wake
        self._name, self._lock = presence.name, threading.Lock()
        self._table: Table[_Row] = Table()
        self._revisions = count(ABSENT + 1)
        self._unsent: dict[str, None] = {}
        self._on_the_way: dict[str, float] = {}
        self._repeats: set[str] = set()  # Of those two, the keys that we have not just written.

    @property
    def loose(self) -> "LooseStore":
        return self

    def get(self, key: str) -> Entry | None:
        self._check()
        row = self._table.rows.get(key)
        return None if row is None else row.entry

    def list(self, prefix: str) -> Sequence[Entry]:
        self._check()
        with self._lock:
            return [row.entry for row in self._table.under(prefix)]

    def swap(self, key: str, revision: int | None, value: bytes | None, ttl: float = 0) -> bool:
        self._check()
        with self._lock:
            row = self._table.rows.get(key)
            if revision not in (None, ABSENT if row is None else row.entry.revision):
                return False
            self._set(key, value, ttl, self._name)
            self._unsent[key] = None
            self._repeats.discard(key)
        if row is not None or value is not None:
            self._wake(key)
        return True

    def renew(self, key: str, ttl: float) -> bool:
        self._check()
        with self._lock:
            if (row := self._table.rows.get(key)) is None:
                return False
            self._table.put(key, _Row(row.entry, time.monotonic() + ttl, self._name))
            self._repeat(key)
        return True

    def close(self) -> None:
        """It ends with the store that it belongs to."""

    def take_unsent(self, sent: float) -> tuple[Sequence[LooseWrite], bool]:
        """What fits in the pulse of that time, and whether there is more."""
        writes, room = [], _BATCH_BYTES
        with self._lock:
            for key in tuple(self._unsent):
                row = self._table.rows.get(key)
                value, ttl = (row.entry.value, row.deadline - sent) if row else (None, 0)
                del self._unsent[key]
                if (size := _BYTES_PER_WRITE + len(key) + len(value or b"")) <= _BATCH_BYTES:
                    writes.append(LooseWrite(key, value, ttl))
                    self._on_the_way[key] = sent
                    if (room := room - size) <= 0:
                        break
            return writes, bool(self._unsent)

    def send_again(self) -> None:
        with self._lock:
            for key, row in self._table.rows.items():
                if row.owner == self._name:
                    self._repeat(key)

    def inherit(self, gone: Collection[str]) -> None:
        """So that keys outlive a rollout, which replaces every coordinator in turn."""
        with self._lock:
            for key, row in self._table.rows.items():
                if row.owner in gone:
                    row.owner = self._name
                    self._repeat(key)

    def hear_own(self, sent: float) -> None:
        with self._lock:
            self._on_the_way = {key: at for key, at in self._on_the_way.items() if at > sent}
            self._repeats = set(filter(self._is_pending, self._repeats))

    def hear(self, sender: str, writes: Sequence[LooseWrite]) -> None:
        """The server's order settles a race: a write of ours that has yet to come back is later.

        A mere repeat gives way. It may have left already, so what it gave way to is sent after it.
        """
        changed, now = [], time.monotonic()
        with self._lock:
            for key, value, ttl in writes:
                if self._is_pending(key) and key not in self._repeats:
                    continue
                row = self._table.rows.get(key)
                if value != (None if row is None else row.entry.value):
                    self._set(key, value, ttl, sender)
                    changed.append(key)
                    if key in self._repeats:
                        self._unsent[key] = None
                elif row is not None:
                    self._table.put(key, _Row(row.entry, now + ttl, sender))
        for key in changed:
            self._wake(key)

    def expire(self, horizon: float) -> None:
        with self._lock:
            due = self._table.pop_due(horizon)
        for key in due:
            self._wake(key)

    def _is_pending(self, key: str) -> bool:
        return key in self._unsent or key in self._on_the_way

    def _repeat(self, key: str) -> None:
        if not self._is_pending(key):
            self._repeats.add(key)
        self._unsent[key] = None

    def _set(self, key: str, value: bytes | None, ttl: float, owner: str) -> None:
        if value is None:
            self._table.pop(key)
        else:
            entry = Entry(key, value, next(self._revisions))
            self._table.put(key, _Row(entry, time.monotonic() + ttl, owner))
