"""Which spans of memory a NIXL agent should have registered.

Registering is slow, so spans stay registered from one pull or version to the next. But an RDMA
registration pins pages, not addresses, so spans are given up once one of their owners is freed.
A device allocation can also be replaced under a living owner, as when a trainer offloads its
weights and brings them back, so each verb asks the driver whether they are still the same ones.
"""

import mmap
import weakref
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from weightwire.layout.columns import Ints, ints
from weightwire.memory import driver
from weightwire.memory.base import Memory
from weightwire.memory.buffers import Buffer
from weightwire.memory.overlap import merged_spans
from weightwire.memory.regions import HOST


class Span(NamedTuple):
    address: int
    length: int
    device: int


class _Entry:
    def __init__(self, spans: Ints, owners: Iterable[object]) -> None:
        self.spans = spans  # (start, end, device)
        self.freed: list[object] = []
        self._watches = [weakref.ref(owner, self.freed.append) for owner in owners]
        self._allocations = _widen_to_allocations(spans)

    def check_allocations(self) -> None:
        self.freed += [old for old in self._allocations if driver.allocation_at(old.start) != old]


class Registry:
    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}
        self._checked: weakref.WeakSet[Memory] = weakref.WeakSet()  # Each verb makes a new one.

    def covers(self, memory: Memory, buffer: Buffer | None) -> bool:
        if memory not in self._checked and (entry := self._entries.get(memory.placement.key)):
            entry.check_allocations()
            self._checked.add(memory)
        keys = [memory.placement.key, *([buffer.address] if buffer else [])]
        return all((e := self._entries.get(key)) is not None and not e.freed for key in keys)

    def drop_freed(self) -> None:
        for entry in self._entries.values():
            entry.check_allocations()
        self._entries = {key: entry for key, entry in self._entries.items() if not entry.freed}

    def add(self, memory: Memory, buffer: Buffer | None) -> None:
        if memory.placement.key not in self._entries:
            regions = memory.placement.regions
            rows = np.flatnonzero(regions.nbytes > 0)  # A slice of a strided row may be one run.
            spans = np.column_stack((regions.address, regions.end, regions.device))[rows]
            self._entries[memory.placement.key] = _Entry(spans, memory.owners)
        if buffer is not None and buffer.address not in self._entries:
            spans = ints([(buffer.address, buffer.address + buffer.nbytes, HOST)])
            self._entries[buffer.address] = _Entry(spans, [buffer.owner])

    def spans(self) -> set[Span]:
        """Disjoint, because NIXL looks for one registration that holds the whole of a run."""
        table = np.concatenate(
            [np.empty((0, 3), np.int64), *(e.spans for e in self._entries.values())]
        )
        spans = set()
        for device in np.unique(table[:, 2]).tolist():
            start, end, _ = table[table[:, 2] == device].T
            # On a device, a registration must not cross into the next allocation.
            start, end = whole_pages(start, end) if device == HOST else merged_spans(start, end)
            spans |= {
                Span(a, b - a, device) for a, b in zip(start.tolist(), end.tolist(), strict=True)
            }
        return spans


def _widen_to_allocations(spans: Ints) -> list[driver.Allocation]:
    """Grow device spans in place to the allocations under them, which many small tensors share."""
    rows = np.flatnonzero(spans[:, 2] != HOST)
    rows = rows[np.argsort(spans[rows, 0])]
    starts, found, first = spans[rows, 0].tolist(), [], 0
    while first < len(starts):
        if (allocation := driver.allocation_at(starts[first])) is None:
            first += 1
            continue
        inside = rows[first : (first := bisect_left(starts, allocation.end))]
        spans[inside, 0] = allocation.start
        spans[inside, 1] = np.maximum(spans[inside, 1], allocation.end)
        found.append(allocation)
    return found


def whole_pages(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """The stretches of pages under host spans, which joins a heap of small tensors into a few."""
    last = (end + mmap.PAGESIZE - 1) & -mmap.PAGESIZE
    start, end = merged_spans(start & -mmap.PAGESIZE, last + 1)  # One byte more joins neighbours.
    return start, end - 1
