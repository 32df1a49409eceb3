"""The mirror of the entries, and when each expires.

Renewals are not stored. So after any time in which some may have been lost, or could not be made,
every entry gets its TTL afresh: a key may expire late, but not early. So that a long TTL still ends
among coordinators that keep restarting, renewing one rewrites its entry four times in that TTL,
and at most once an hour.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from weightwire.coordinator.stores.base import Entry
from weightwire.coordinator.stores.mirrored.backend import Change
from weightwire.coordinator.stores.mirrored.formats import Form, Stored, name_of
from weightwire.coordinator.stores.mirrored.values import parts_of
from weightwire.coordinator.stores.table import Table

log = logging.getLogger(__name__)

_LONG_SECONDS = 3600.0


@dataclass(slots=True)
class Row:
    stored: Stored
    plain: Entry | None  # Unless the value has to be unpacked.
    deadline: float


@dataclass(slots=True)
class Sighting:
    """An object as it was, and then its next change."""

    position: int
    row: Row | None  # Even if it has expired.
    is_live: bool
    is_written: bool = False
    changed: threading.Event = field(default_factory=threading.Event)
    change: Change | None = None  # Unknown if a listing came first.


class Entries:
    def __init__(self, now: Callable[[], float], wake: Callable[[str], None]) -> None:
        self._now, self._wake, self._lock = now, wake, threading.Lock()
        self._live: Table[Row] = Table()
        self.get = self._live.rows.get
        self._positions: dict[str, int] = {}
        self._named: dict[str, Row] = {}
        self._by_origin: dict[int, Row] = {}
        self._expired: set[str] = set()  # Names that the server still has.
        self._renewed: set[int] = set()
        self._sightings: dict[str, Sighting] = {}

    def under(self, prefix: str) -> Sequence[Row]:
        with self._lock:
            return self._live.under(prefix)

    def renew(self, key: str, ttl: float) -> bool | None:
        """`None` if it takes a write. One that is overdue may be being deleted elsewhere."""
        with self._lock:
            if (row := self.get(key)) is None:
                return False
            now, stored = time.monotonic(), row.stored
            if ttl != stored.ttl or now > row.deadline or self._excess_age(stored):
                return None
            row.deadline = now + ttl
            self._renewed.add(stored.origin)
            return True

    @contextmanager
    def sight(self, name: str) -> Iterator[Sighting]:
        """For one thread at a time for each name."""
        with self._lock:
            row = self._named.get(name)
            is_live = row is not None and name not in self._expired
            self._sightings[name] = sighting = Sighting(self._positions.get(name, 0), row, is_live)
        try:
            yield sighting
        finally:
            with self._lock:
                self._sightings.pop(name, None)

    def apply(self, change: Change) -> bool:
        """Whether its writer may be waiting to hear that it has arrived here."""
        with self._lock:
            was_expired = change.name in self._expired
            key = self._replace(change, is_listed=False)
            sighting = self._sightings.pop(change.name, None)
        if key is not None:
            self._wake(key)
        if sighting is not None:
            sighting.change = change
            sighting.changed.set()
        is_ours = sighting is not None and sighting.is_written
        return not is_ours and not (was_expired and change.data is None)

    def are_lost_from(self, listed: Sequence[Change]) -> bool:
        """Whether one that was meant to last is missing or older. Others come and go anyway."""
        positions = {change.name: change.position for change in listed}
        with self._lock:
            lasting = time.monotonic() + _LONG_SECONDS
            return any(
                row.deadline > lasting and positions.get(name, 0) < self._positions[name]
                for name, row in self._named.items()
            )

    def reload(self, listed: Sequence[Change]) -> None:
        with self._lock:
            gone = self._positions.keys() - {change.name for change in listed}
            changes = [Change(name, 0, None) for name in gone]
            changes += [c for c in listed if self._positions.get(c.name) != c.position]
            keys = [self._replace(change, is_listed=True) for change in changes]
            sightings, self._sightings = self._sightings, {}
        self.reprieve()
        for key in keys:
            if key is not None:
                self._wake(key)
        for sighting in sightings.values():
            sighting.changed.set()

    def reprieve(self) -> None:
        with self._lock:
            now = time.monotonic()
            for row in self._live.rows.values():
                afresh = now + row.stored.ttl - self._excess_age(row.stored)
                row.deadline = max(row.deadline, afresh)

    def take_renewed(self, limit: int) -> Sequence[int]:
        with self._lock:
            return [self._renewed.pop() for _ in range(min(limit, len(self._renewed)))]

    def send_again(self, renewed: Sequence[int]) -> None:
        with self._lock:
            self._renewed.update(renewed)

    def hear(self, renewed: Sequence[int]) -> None:
        revived = []
        with self._lock:
            now = time.monotonic()
            for row in filter(None, map(self._by_origin.get, renewed)):
                row.deadline = max(row.deadline, now + row.stored.ttl)
                if (key := row.stored.key) not in self._live.rows:
                    self._expired.discard(name_of(key))
                    self._live.put(key, row)
                    revived.append(key)
        for key in revived:
            self._wake(key)

    def expire(self, horizon: float) -> None:
        with self._lock:
            due = self._live.pop_due(horizon)
            self._expired.update(map(name_of, due))
        for key in due:
            self._wake(key)

    def expired(self) -> Iterator[tuple[str, int, Stored]]:
        """In an order of its own, so that coordinators share the work of deleting them."""
        with self._lock:
            names = list(self._expired)
        random.shuffle(names)
        for name in names:
            with self._lock:
                if name not in self._expired:
                    continue
                position, stored = self._positions[name], self._named[name].stored
            yield name, position, stored

    def parts(self) -> set[str]:
        with self._lock:
            kept = [row.stored for row in self._named.values()]
        return {name for stored in kept for name in parts_of(stored.form, stored.body)}

    def _excess_age(self, stored: Stored) -> float:
        if stored.ttl <= _LONG_SECONDS:
            return 0
        return max(self._now() - stored.written - max(_LONG_SECONDS, stored.ttl / 4), 0)

    def _replace(self, change: Change, *, is_listed: bool) -> str | None:
        """Returns the key if a reader could tell the difference."""
        name, stored = change.name, _decode(change)
        before = None if name in self._expired else self._named.get(name)
        self._expired.discard(name)
        self._positions.pop(name, None)
        if (old := self._named.pop(name, None)) is not None:
            self._by_origin.pop(old.stored.origin, None)
        if change.data is not None:
            self._positions[name] = change.position
        if stored is None:
            if before is not None:
                self._live.pop(before.stored.key)
            return None if before is None else before.stored.key
        plain = Entry(stored.key, stored.body, stored.revision)
        deadline = time.monotonic() + stored.ttl - (self._excess_age(stored) if is_listed else 0)
        row = Row(stored, plain if stored.form is Form.PLAIN else None, deadline)
        self._named[name] = self._by_origin[stored.origin] = row
        self._live.put(stored.key, row)
        return None if before and before.stored.revision == stored.revision else stored.key


def _decode(change: Change) -> Stored | None:
    """A damaged one counts as absent, and stays until its key is written."""
    if change.data is None:
        return None
    try:
        if name_of((stored := Stored.decode(change.data)).key) == change.name:
            return stored
    except ValueError:
        pass
    log.warning("The store's object %r is damaged, and is ignored", change.name)
    return None
