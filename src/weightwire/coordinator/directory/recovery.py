"""The time after a loss of the store, in which clients have yet to say again what they said.

An answer that rests on an absence waits until it is over: that no reader is left to wait for, or
that a version has no place in the order.

A store that is empty from the start may be new or lost. A caller that was talking to a coordinator
before then settles that.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from weightwire.coordinator.directory.watching import watch
from weightwire.coordinator.keys import key_of
from weightwire.coordinator.stores.base import Store, StoreError

_LEASES = 2 / 3  # The slowest pace is half a lease, and a follower may wait a quarter longer.
_T = TypeVar("_T")


class Recovery:
    def __init__(self, store: Store, lease: float) -> None:
        self._store, self._seconds = store, _LEASES * lease
        self._began, self._lost_before = time.monotonic(), float("-inf")
        self._began_empty = True
        with suppress(StoreError):
            self._began_empty = not store.list(key_of("clocks"))

    def note_caller(self, connected_seconds: float) -> None:
        if self._began_empty and connected_seconds > time.monotonic() - self._began:
            self._lost_before = self._began

    @property
    def seconds_left(self) -> float:
        """Ask after the reads that showed the absence."""
        lost_at = max(self._store.lost_at, self._lost_before)
        return max(lost_at + self._seconds - time.monotonic(), 0)

    def watch(
        self,
        prefixes: Sequence[str],
        seconds: float,
        look: Callable[[], _T],
        is_news: Callable[[_T], bool],
    ) -> _T:
        """No write marks its end. So a wait ends with a loss and with that, and is asked again."""
        store, lost_at = self._store, self._store.lost_at
        seconds = min(seconds, self.seconds_left or seconds)
        return watch(
            store, prefixes, seconds, look, lambda found: is_news(found) or store.lost_at != lost_at
        )
