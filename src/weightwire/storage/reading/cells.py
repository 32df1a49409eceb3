"""Whole ranges of remote files, kept for a while so that several slices are cut from one read.

There is room for only a few, so the heads that share them must keep in step. One that is about to
push out what a *companion* has yet to take waits for it: while that one keeps moving, and for
little more than half of their time together. Heads become companions by taking the same cell.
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
from weightwire.storage.retrier import Retrier

MAX_CELL_BYTES = 4 << 20
_MIN_CELL_BYTES = 64 << 10
_CELLS_WANTED = 16
_CHECK_SECONDS = 0.1
_LEAD = 0.35  # Of the room. All of a head's waiting requests may be let in at once, on top of it.
_FIRST_REQUEST_SECONDS = 1.0
_NEAR_BYTES = 1 << 30  # One that has just come can make up this much, if the others wait.


@dataclass
class _Company:
    since: float
    waited: float = 0.0
    waited_until: float = 0.0
    is_over: bool = False


@dataclass(eq=False)
class Head:
    """One who takes its ranges of some files in order. Positions are those of `Stored`."""

    files: Hashable
    moved_at: float
    tenants: int = 0
    asking: list[int] = field(default_factory=list)  # Where each request under way starts.
    front: int | None = None  # It needs nothing before this.
    companions: dict["Head", _Company] = field(default_factory=dict)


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
        self.bytes_in_flight = self._quota // 2
        """What one head's requests may span at once."""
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
            head = self._heads.setdefault(name, Head(files, time.monotonic()))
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
    def turn(self, head: Head, start: int, end: int, *, overlaps: bool) -> Iterator[bool]:
        """Around a request. Gives false after a short wait, if the head must wait longer still.

        Where the heads' layouts are known to overlap, those that are near are companions at once.
        """
        with self._changed:
            head.asking.append(start)
            self._advance(head)
            for other in self._heads.values() if overlaps else ():
                if other.front is not None and abs(other.front - start) < _NEAR_BYTES:
                    _introduce(head, other)
            is_due = self._changed.wait_for(lambda: not self._is_ahead(head, end), _CHECK_SECONDS)
        try:
            yield is_due
        finally:
            with self._changed:
                head.asking.remove(start)
                if is_due:
                    for cell in self._cells_of(head):
                        if cell.start < end and start < cell.end:
                            cell.takers.add(head)
                            for other in cell.takers:
                                _introduce(head, other)
                    self._advance(head)

    @contextmanager
    def holding(
        self, files: Hashable, start: int, end: int, load: Callable[[int], None], retrier: Retrier
    ) -> Iterator[int]:
        """The address of a cell. Of all who ask together, one calls `load` with that address."""
        with self._changed:
            # Each wait is for another thread's read, which has a deadline of its own.
            while (cell := self._claim(files, start, end)) is None:
                self._changed.wait(_CHECK_SECONDS)
                retrier.pause(0)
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

    def _is_ahead(self, head: Head, end: int) -> bool:
        if any(cell.start < end <= cell.end for cell in self._cells_of(head)):
            return False  # Another has been here, so it pushes nothing out.
        now = time.monotonic()
        for other in self._heads.values():
            company = head.companions.get(other)
            is_new = other.front is None and other.files == head.files
            if is_new or (company and not company.is_over and _is_before(other, head)):
                owed = sum(cell.end - cell.start for cell in self._owed_to(other))
                if owed > _LEAD * self._quota and (company is None or self._bears(company, now)):
                    return True
        return False

    def _bears(self, company: _Company, now: float) -> bool:
        company.waited += min(now - company.waited_until, _CHECK_SECONDS)
        company.waited_until = now
        company.is_over = company.waited > self._patience + (now - company.since) / 2
        return not company.is_over

    def _owed_to(self, head: Head) -> list[_Cell]:
        """What it and its companions have read beyond its front, or are reading."""
        cells, front, idle = self._cells_of(head), head.front, time.monotonic() - head.moved_at
        if front is None or idle >= self._patience:
            return cells if idle < _FIRST_REQUEST_SECONDS and front is None else []
        theirs = {
            head,
            *(other for other, company in head.companions.items() if not company.is_over),
        }
        return [c for c in cells if c.end > front and (not c.takers or c.takers & theirs)]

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


def _introduce(head: Head, other: Head) -> None:
    if other is not head and other.files == head.files and other not in head.companions:
        head.companions[other] = other.companions[head] = _Company(time.monotonic())


def _is_before(head: Head, other: Head) -> bool:
    return (head.front or 0) < (other.front or 0)
