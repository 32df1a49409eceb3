"""Which regions share bytes. Views that interleave, like the columns of a fused weight, share none.

Host and GPU addresses come from one address space, so equal addresses mean the same memory.
"""

import numpy as np

from weightwire.layout.columns import Ints, ints
from weightwire.memory.host import array_at
from weightwire.memory.regions import Regions

_MAX_WORK = 100_000


class Footprint:
    """Some rows of regions, sorted by address so that neighbours are quick to find."""

    def __init__(self, regions: Regions, rows: Ints) -> None:
        self._regions = regions
        self._rows = rows[np.argsort(regions.address[rows], kind="stable")]
        self._start = regions.address[self._rows]
        self._end = regions.end[self._rows]
        self._reach = np.maximum.accumulate(self._end)
        self._low, self._high = (int(self._start[0]), int(self._reach[-1])) if len(rows) else (0, 0)

    def touches(self, other: "Footprint") -> bool:
        if self._high <= other._low or other._high <= self._low:  # A pull asks every holding.
            return False
        before = np.searchsorted(self._start, other._end)
        near = np.flatnonzero((before > 0) & (self._reach[before - 1] > other._start))
        return any(
            _share(self._regions, row, other._regions, int(other._rows[place]))
            for place in near
            for row in self._reaching(int(before[place]), int(other._start[place]))
        )

    def tangled_rows(self) -> Ints:
        """The rows that may share bytes with another row, or among their own elements."""
        regions = self._regions
        strided = self._rows[~regions.contiguous[self._rows]]
        tangled = {row for row in strided.tolist() if _may_repeat(regions, row)}
        for place in (np.flatnonzero(self._reach[:-1] > self._start[1:]) + 1).tolist():
            row = int(self._rows[place])
            for earlier in self._reaching(place, int(self._start[place])):
                if _share(regions, earlier, regions, row):
                    tangled.update((earlier, row))
        return ints(sorted(tangled))

    def _reaching(self, before: int, address: int) -> list[int]:
        """Those of the first `before` rows that end after `address`."""
        first = int(np.searchsorted(self._reach, address, side="right"))
        return list(self._rows[first:before][self._end[first:before] > address].tolist())


def merged_spans(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """The fewest disjoint spans that hold the given ones. Spans that only abut stay apart."""
    order = np.argsort(start, kind="stable")
    start, reach = start[order], np.maximum.accumulate(end[order])
    opens = np.ones(len(start), dtype=bool)
    opens[1:] = start[1:] >= reach[:-1]
    return start[opens], reach[np.roll(opens, -1)]


def _share(a: Regions, row_a: int, b: Regions, row_b: int) -> bool:
    try:  # This solves for a common address and reads no memory, so device addresses are fine.
        views = array_at(*a.view(row_a)), array_at(*b.view(row_b))
        return bool(np.shares_memory(*views, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _may_repeat(regions: Regions, row: int) -> bool:
    _, shape, reach, strides = regions.view(row)
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False
