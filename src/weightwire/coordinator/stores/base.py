"""The contract of a store: keys that expire, changed one at a time by compare-and-swap.

A store knows nothing of versions or holders. When it cannot answer it raises `StoreError`, and
never gives an empty result in its place. A `swap` that raises may still take effect.

- All coordinators see all writes in one order, and a `swap` compares with the very latest.
- Once `swap` has returned, every later read sees that write or a later one. While it is under way,
  one coordinator may see it before another. Both hold across coordinators.
- A key may expire late, and at slightly different times for different coordinators. After an
  outage of the store or of a coordinator, it may get its whole TTL again.
- The whole content may be lost at any time. No revision is then used again.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from weightwire.coordinator.stores.watches import Watch

ABSENT = 0
"""The revision of a key that does not exist."""


class StoreError(Exception):
    pass


class Entry(NamedTuple):
    key: str
    value: bytes
    revision: int  # Different after every write to the key.


class Store(Protocol):
    @property
    def loose(self) -> "Store":
        """Keys for advice that changes often, and whose loss costs nothing. Each has one home.

        The contract is the same among one coordinator's threads. Other coordinators may see a write
        a second or two late, and of two that race the later wins, so a store can batch them.
        Their revisions mean nothing to another coordinator, and they may end with the last one.
        """

    @property
    def lost_at(self) -> float:
        """When this coordinator last saw signs of a loss or a rollback, by its monotonic clock.

        It is set before any read shows the loss, and is `-inf` until then.
        """

    def get(self, key: str) -> Entry | None: ...

    def list(self, prefix: str) -> Sequence[Entry]:
        """The live entries whose keys start with `prefix`, in order of key."""

    def swap(self, key: str, revision: int | None, value: bytes | None, ttl: float = 0) -> bool:
        """Write `value` for `ttl` seconds, or delete with `None`, if the key is at `revision`.

        A `revision` of `None` matches any. Writing the value that the key already has may also
        succeed from an earlier revision, if it has had that value ever since. Such swaps can then
        share one write, which still makes a new revision while each of them is under way.
        """

    def renew(self, key: str, ttl: float) -> bool:
        """Give a live key `ttl` more seconds from now, without changing it or waking a watch."""

    def watch(
        self, prefixes: Sequence[str], *, by_key: bool = False
    ) -> AbstractContextManager[Watch]:
        """Hears of this coordinator's writes before `swap` returns, and of others' soon after.

        It hears of loose keys too. With `by_key` it also remembers which keys changed.
        """

    def close(self) -> None:
        """Also wakes every watch."""
