"""The contract of a store: keys that expire, changed one at a time by compare-and-swap.

A store knows nothing of versions or holders. When it cannot answer it raises `StoreError`, and
never gives an empty result in its place.
"""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

ABSENT = 0
"""The revision of a key that does not exist."""


class StoreError(Exception):
    pass


class Entry(NamedTuple):
    key: str
    value: bytes
    revision: int  # Different after every write to the key.


class Store(Protocol):
    def get(self, key: str) -> Entry | None: ...

    def list(self, prefix: str) -> Sequence[Entry]:
        """The live entries whose keys start with `prefix`, in order of key."""

    def swap(self, key: str, revision: int | None, value: bytes | None, ttl: float = 0) -> bool:
        """Write `value` for `ttl` seconds, or delete with `None`, if the key is at `revision`.

        A `revision` of `None` matches any.
        """

    def renew(self, key: str, ttl: float) -> bool:
        """Give a live key `ttl` more seconds from now, without changing it or waking a watch."""

    def watch(self, prefixes: Sequence[str]) -> AbstractContextManager[threading.Event]:
        """An event that is set when a key under a prefix is written, deleted or expires."""

    def close(self) -> None:
        """Also wakes every watch."""
