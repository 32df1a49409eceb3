"""Stamps. Each is later than all that its model has had, even if the wall clock has gone back."""

import itertools
import time

from weightwire.coordinator.directory.watching import SharedLooks
from weightwire.coordinator.keys import key_of
from weightwire.coordinator.rpc.limits import MAX_CALLS
from weightwire.coordinator.stores.base import ABSENT, Store

HISTORY_SECONDS = 30 * 86400.0  # How long tombstones, stamps and clocks last.


class Clock:
    def __init__(self, store: Store) -> None:
        self._store, self._looks = store, SharedLooks()

    def tick(self, model: str) -> int:
        """Those who ask together share one write, and each gets a stamp of its own."""
        return next(self._looks.ask(model, lambda: itertools.count(self.advance(model, 0))))

    def advance(self, model: str, at_least: int) -> int:
        """Returns the first of as many new stamps as there can be calls."""
        key = key_of("clocks", model)
        while True:
            entry = self._store.get(key)
            first = max(time.time_ns(), at_least, int(entry.value) + 1 if entry else 0)
            revision = entry.revision if entry else ABSENT
            if self._store.swap(key, revision, b"%d" % (first + MAX_CALLS), HISTORY_SECONDS):
                return first
