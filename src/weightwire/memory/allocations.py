"""The allocations under tensors, and noticing when they go."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from weightwire.layout.columns import Ints
from weightwire.memory import driver
from weightwire.memory.collector import collector_paused

_OWNERS_AT_A_GLANCE = 2048  # About 2 ms, or 0.1% of a core in an idle holder.


def allocations_under(device: int, start: Ints, end: Ints) -> list[driver.Allocation]:
    """Of disjoint device spans, in order. None at all if the driver does not know every byte.

    A tensor in one of torch's expandable segments may lie in several.
    """
    found: list[driver.Allocation] = []
    reached = 0
    while (first := int(end.searchsorted(reached, side="right"))) < len(end):
        if (allocation := driver.allocation_at(device, max(int(start[first]), reached))) is None:
            return []
        found.append(allocation)
        reached = allocation.end
    return found


class _Watch(weakref.ref[Any]):
    __slots__ = ("base", "hull", "key")
    key: int
    base: int
    hull: list[int]


class Owners:
    """Watches storages, arrays and mappings, without keeping them alive."""

    def __init__(self, on_free: Callable[[], None]) -> None:
        """`on_free` is called by whichever thread frees one, in the middle of anything."""
        self._watches: dict[int, _Watch] = {}
        freed: deque[_Watch] = deque()

        def note(watch: _Watch) -> None:
            freed.append(watch)
            on_free()

        self._freed, self._note = freed, note
        self._unseen: list[int] = []

    @collector_paused()
    def watch(self, owners: Sequence[Any], which: Ints, spans: Ints) -> Ints:
        """Each (start, end, device) lies in one of the owners. Returns each owner's hull."""
        if not len(which):
            return spans
        ids = np.fromiter(map(id, owners), dtype=np.int64, count=len(owners))[which]
        order = np.argsort(ids, kind="stable")
        heads = np.flatnonzero(np.diff(ids[order], prepend=0))
        hulls = spans[order[heads]]
        hulls[:, 0] = np.minimum.reduceat(spans[order, 0], heads)
        hulls[:, 1] = np.maximum.reduceat(spans[order, 1], heads)
        for index, hull in zip(which[order[heads]].tolist(), hulls.tolist(), strict=True):
            owner = owners[index]
            watch, base = self._watches.get(id(owner)), _base_of(owner)
            if watch is not None and watch() is owner:
                if watch.base == base:
                    watch.hull[:2] = min(watch.hull[0], hull[0]), max(watch.hull[1], hull[1])
                    continue
                self._freed.append(watch)
            watch = self._watches[id(owner)] = _Watch(owner, self._note)
            watch.key, watch.base, watch.hull = id(owner), base, hull
        return hulls

    def look_for_moves(self) -> None:
        """A storage that is resized frees its memory and lives on. Only asking each shows that."""
        self._look_at(self._watches.values())

    def glance(self) -> None:
        """Look for moves among the next few."""
        keys = self._unseen or list(self._watches)
        self._unseen = keys[_OWNERS_AT_A_GLANCE:]
        self._look_at(filter(None, map(self._watches.get, keys[:_OWNERS_AT_A_GLANCE])))

    def take_freed(self) -> Ints:
        """The hulls of those that have gone since the last call."""
        hulls = []
        while self._freed:
            hulls.append((watch := self._freed.popleft()).hull)
            if self._watches.get(watch.key) is watch:
                del self._watches[watch.key]
        return np.array(hulls, dtype=np.int64).reshape(-1, 3)

    def _look_at(self, watches: Iterable[_Watch]) -> None:
        self._freed += [watch for watch in watches if _base_of(watch()) != watch.base]


def _base_of(owner: Any) -> int:
    return owner.data_ptr() if hasattr(owner, "data_ptr") else 0
