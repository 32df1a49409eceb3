"""Who is watching which keys. Every store tells them through this."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_MAX_REMEMBERED = 1 << 16


class Watch(threading.Event):
    """Set when a key under one of its prefixes is written, deleted or expires."""

    def __init__(self, *, by_key: bool) -> None:
        super().__init__()
        self._by_key, self._lock = by_key, threading.Lock()
        self._keys: set[str] | None = set() if by_key else None

    def take(self) -> set[str] | None:
        """The keys that have changed since the last time. `None` means that any may have."""
        with self._lock:
            self.clear()
            keys, self._keys = self._keys, set() if self._by_key else None
            return keys

    def tell(self, key: str | None) -> None:
        with self._lock:
            if key is None or self._keys is None or len(self._keys) >= _MAX_REMEMBERED:
                self._keys = None
            else:
                self._keys.add(key)
            if not self.is_set():
                self.set()


class Watches:
    """A change costs nothing for the watches that it does not concern."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._under: dict[str, set[Watch]] = {}
        self._lengths: Counter[int] = Counter()

    @contextmanager
    def watch(self, prefixes: Sequence[str], *, by_key: bool = False) -> Iterator[Watch]:
        watch, distinct = Watch(by_key=by_key), set(prefixes)
        with self._lock:
            for prefix in distinct:
                self._under.setdefault(prefix, set()).add(watch)
            self._lengths += Counter(map(len, distinct))
        try:
            yield watch
        finally:
            with self._lock:
                for prefix in distinct:
                    self._under[prefix].remove(watch)
                    if not self._under[prefix]:
                        del self._under[prefix]
                self._lengths -= Counter(map(len, distinct))

    def wake(self, key: str | None) -> None:
        """`None` wakes them all, for a store that has lost track or is closing."""
        with self._lock:
            prefixes = self._under if key is None else [key[:n] for n in self._lengths]
            concerned = {watch for prefix in prefixes for watch in self._under.get(prefix, ())}
        for watch in concerned:
            watch.tell(key)
