"""Whole ranges of remote files, kept for a while so that several slices are cut from one read.

There is room for only a few, so the heads that share them must keep in step. One that is about to
push out what another has yet to take waits for it: while that one keeps moving, and for no more
than half of its own time.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from weightwire.memory.buffers import BufferPool
from weightwire.memory.host import allocate
from weightwire.storage.effort import Effort

MAX_CELL_BYTES = 4 << 20
_MIN_CELL_BYTES = 64 << 10
_CELLS_WANTED = 16
_CHECK_SECONDS = 0.1
_LEAD = 0.6  # Of the room. The rest is for requests that are already under way.
_FIRST_REQUEST_SECONDS = 1.0


@dataclass(eq=False)
class Head:
    """One who takes its ranges of some files in order. Positions are those of `Stored`."""

    files: Hashable
    joined_at: float
    moved_at: float
    tenants: int = 0
    asking: list[int] = field(default_factory=list)  # Where each request under way starts.
    front: int | None = None  # It needs nothing before this.
    waited: float = 0.0
    waited_until: float = 0.0


@dataclass(eq=False)
class _Cell:
    files: Hashable
    start: int
    end: int
    pages: NDArray[np.uint8] | None = None
    users: int = 0
    takers: set[Head] = field(default_factory=set)


class Cells:
    """One client's cache. While it has anything, it has half the memory of a pool."""

    def __init__(self, pool: BufferPool, patience: float) -> None:
        self._pool, self._quota = pool, pool.slots * pool.slot_bytes // 2
        share = 1 << (max(self._quota // _CELLS_WANTED, _MIN_CELL_BYTES).bit_length() - 1)
        self.cell_bytes = min(share, MAX_CELL_BYTES)
        self._patience = patience
        self._changed = threading.Condition()
        self._cells: OrderedDict[Hashable, _Cell] = OrderedDict()  # The least lately used first.
        self._heads: dict[Hashable, Head] = {}
        self._nbytes = self._tenants = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """It is emptied when the last of these ends."""
        with self._changed:
            self._tenants += 1
        try:
            yield
        finally:
            with self._changed:
                self._tenants -= 1
                if not self._tenants:
                    self._make_room(self._quota)
                    self._pool.set_aside(0)

    @contextmanager
    def joined_by(self, name: Hashable, files: Hashable) -> Iterator[Head]:
        """All who give the same name are one head."""
        with self._changed:
            now = time.monotonic()
            head = self._heads.setdefault(name, Head(files, now, now))
            head.tenants += 1
        try:
            yield head
        finally:
            with self._changed:
                head.tenants -= 1
                if not head.tenants:
                    del self._heads[name]
                    self._changed.notify_all()

    @contextmanager
    def turn(self, head: Head, start: int, end: int) -> Iterator[bool]:
        """Around a request. Gives false after a short wait, if the head must wait longer still."""
        with self._changed:
            head.asking.append(start)
            self._advance(head)
            is_due = self._changed.wait_for(lambda: not self._is_ahead(head, start), _CHECK_SECONDS)
        try:
            yield is_due
        finally:
            with self._changed:
                head.asking.remove(start)
                if is_due:
                    for cell in self._cells_of(head):
                        if cell.start < end and start < cell.end:
                            cell.takers.add(head)
                    self._advance(head)

    @contextmanager
    def holding(
        self, files: Hashable, start: int, end: int, load: Callable[[int], None], effort: Effort
    ) -> Iterator[int]:
        """The address of a cell. Of all who ask together, one calls `load` with that address."""
        with self._changed:
            # Each wait is for another thread's read, which has a deadline of its own.
            while (cell := self._claim(files, start, end)) is None:
                self._changed.wait(_CHECK_SECONDS)
                effort.pause(0)
            cell.users += 1
        try:
            if (pages := cell.pages) is None:
                load((pages := allocate(end - start)).ctypes.data)
                with self._changed:
                    cell.pages = pages
                    self._changed.notify_all()
            yield pages.ctypes.data
        finally:
            with self._changed:
                cell.users -= 1
                if cell.pages is None:
                    self._remove(cell)
                self._changed.notify_all()

    def _advance(self, head: Head) -> None:
        if head.asking and (front := min(head.asking)) != head.front:
            head.front, head.moved_at = front, time.monotonic()
            self._changed.notify_all()

    def _is_ahead(self, head: Head, start: int) -> bool:
        if any(cell.start <= start < cell.end for cell in self._cells_of(head)):
            return False
        behind = (h for h in self._heads.values() if (h.front or 0) < (head.front or 0))
        owed = (cells for other in behind if (cells := self._owed_to(other)))
        room = _LEAD * self._quota
        if not any(
            any(head in cell.takers for cell in cells)
            and sum(cell.end - cell.start for cell in cells) > room
            for cells in owed
        ):
            return False
        now = time.monotonic()
        head.waited += min(now - head.waited_until, _CHECK_SECONDS)
        head.waited_until = now
        return head.waited < self._patience + (now - head.joined_at) / 2

    def _owed_to(self, head: Head) -> list[_Cell]:
        """What those whom it follows have read beyond it. Nothing, once it has lost their trail."""
        cells, front, idle = self._cells_of(head), head.front, time.monotonic() - head.moved_at
        if front is None:
            return cells if idle < _FIRST_REQUEST_SECONDS else []
        here = next((cell for cell in cells if cell.start <= front < cell.end), None)
        if here is None or idle >= self._patience:
            return []
        ahead = (cell for cell in cells if cell.end > front)
        return [cell for cell in ahead if not cell.takers or cell.takers & here.takers]

    def _cells_of(self, head: Head) -> list[_Cell]:
        return [cell for cell in self._cells.values() if cell.files == head.files]

    def _claim(self, files: Hashable, start: int, end: int) -> _Cell | None:
        if (cell := self._cells.get(key := (files, start))) is not None:
            self._cells.move_to_end(key)
            return None if cell.pages is None else cell
        if not self._make_room(end - start):
            return None
        self._pool.set_aside(self._pool.slots // 2)
        self._cells[key], self._nbytes = _Cell(files, start, end), self._nbytes + end - start
        return self._cells[key]

    def _make_room(self, nbytes: int) -> bool:
        while self._cells and self._nbytes + nbytes > self._quota:
            if not (idle := [cell for cell in self._cells.values() if not cell.users]):
                return False
            owed = {cell for head in self._heads.values() for cell in self._owed_to(head)}
            self._remove(next((cell for cell in idle if cell not in owed), idle[0]))
        return True

    def _remove(self, cell: _Cell) -> None:
        del self._cells[cell.files, cell.start]
        self._nbytes -= cell.end - cell.start
