"""Whole ranges of remote files, kept for a while so that several slices are cut from one read."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from weightwire.memory.buffers import BufferPool
from weightwire.memory.host import allocate
from weightwire.storage.effort import Effort

MAX_CELL_BYTES = 4 << 20
_MIN_CELL_BYTES = 64 << 10
_CELLS_WANTED = 16
_CHECK_SECONDS = 0.1


@dataclass
class _Cell:
    nbytes: int
    pages: NDArray[np.uint8] | None = None
    users: int = 0


class Cells:
    """One client's cache. While it has anything, it has half the memory of a pool."""

    def __init__(self, pool: BufferPool) -> None:
        self._pool, self._quota = pool, pool.slots * pool.slot_bytes // 2
        share = 1 << (max(self._quota // _CELLS_WANTED, _MIN_CELL_BYTES).bit_length() - 1)
        self.cell_bytes = min(share, MAX_CELL_BYTES)
        self._changed = threading.Condition()
        self._cells: OrderedDict[Hashable, _Cell] = OrderedDict()  # The least lately used first.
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
    def holding(
        self, key: Hashable, nbytes: int, load: Callable[[int], None], effort: Effort
    ) -> Iterator[int]:
        """The address of a cell. Of all who ask together, one calls `load` with that address."""
        with self._changed:
            # Each wait is for another thread's read, which has a deadline of its own.
            while (cell := self._claim(key, nbytes)) is None:
                self._changed.wait(_CHECK_SECONDS)
                effort.pause(0)
            cell.users += 1
        try:
            if (pages := cell.pages) is None:
                load((pages := allocate(nbytes)).ctypes.data)
                with self._changed:
                    cell.pages = pages
                    self._changed.notify_all()
            yield pages.ctypes.data
        finally:
            with self._changed:
                cell.users -= 1
                if cell.pages is None:
                    self._nbytes -= self._cells.pop(key).nbytes
                self._changed.notify_all()

    def _claim(self, key: Hashable, nbytes: int) -> _Cell | None:
        if (cell := self._cells.get(key)) is not None:
            self._cells.move_to_end(key)
            return None if cell.pages is None else cell
        if not self._make_room(nbytes):
            return None
        self._pool.set_aside(self._pool.slots // 2)
        self._cells[key], self._nbytes = _Cell(nbytes), self._nbytes + nbytes
        return self._cells[key]

    def _make_room(self, nbytes: int) -> bool:
        while self._cells and self._nbytes + nbytes > self._quota:
            if (key := next((k for k, c in self._cells.items() if not c.users), None)) is None:
                return False
            self._nbytes -= self._cells.pop(key).nbytes
        return True
