"""A copy of the keys under one prefix, which reads again only those that have changed."""

import time
from contextlib import ExitStack
from urllib.parse import unquote

from weightwire.coordinator.keys import below
from weightwire.coordinator.stores.base import Store

LONG_AGO = float("-inf")

_RELIST_SECONDS = 10.0  # So that nothing that a watch has missed is believed for long.
_GETS_PER_LIST = 4  # And one more for each so many entries:
_ENTRIES_PER_GET = 8


class PrefixCopy:
    """One thread at a time may call it."""

    def __init__(self, store: Store, prefix: str, life: ExitStack) -> None:
        self._store, self._prefix = store, prefix
        self._watch = life.enter_context(store.watch([prefix], by_key=True))
        self.start_again()

    def start_again(self) -> None:
        """The next changes will be all that there is."""
        self._values: dict[str, bytes] = {}
        self._listed_at = LONG_AGO

    def changes(self, listed_since: float = LONG_AGO) -> dict[str, bytes | None]:
        """By the last part of the key. `None` is for one that has gone.

        The watch hears late of other coordinators' writes. `listed_since` does not rely on it.
        """
        now, due = time.monotonic(), self._watch.take() if self._watch.is_set() else set()
        listed_at, self._listed_at = self._listed_at, LONG_AGO  # In case the store fails.
        found: dict[str, bytes | None]
        if (
            due is None
            or listed_at < max(listed_since, now - _RELIST_SECONDS)
            or len(due) > _GETS_PER_LIST + len(self._values) // _ENTRIES_PER_GET
        ):
            found, listed_at = dict.fromkeys(self._values), now
            found.update((entry.key, entry.value) for entry in self._store.list(self._prefix))
        else:
            found = {key: e.value if (e := self._store.get(key)) else None for key in due}
        self._listed_at, changes = listed_at, {}
        for key, value in found.items():
            if value != self._values.get(key):
                changes[unquote(key[len(self._prefix) : -1])] = value
                if value is None:
                    del self._values[key]
                else:
                    self._values[key] = value
        return changes

    def knows(self, name: str, value: bytes) -> None:
        """Its owner has written this, and need not be told."""
        self._values[below(self._prefix, name)] = value
