"""A bounded set of reusable host buffers, for bytes that a transport cannot use where they lie."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from weightwire.errors import Unavailable
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.memory.host import allocate

MAX_SLOT_BYTES = 32 << 20  # A call this long hides the wait for the GIL that follows it.
_SLOTS_WANTED = 4


class NoFreeBuffer(Unavailable):
    pass


@dataclass(frozen=True, eq=False)
class Buffer:
    address: int
    nbytes: int
    owner: object
    pinned: bool


class BufferPool:
    """Buffers are made when first needed, so plain host tensors never cause one."""

    def __init__(self, nbytes: int, patience: float) -> None:
        # A power of two, because torch rounds pinned allocations up to one.
        share = 1 << (max(nbytes // _SLOTS_WANTED, BLOCK_BYTES).bit_length() - 1)
        self.slot_bytes = min(share, MAX_SLOT_BYTES)
        self.slots = max(nbytes // self.slot_bytes, 1)
        self._vacancies = threading.Semaphore(self.slots)
        self._patience = patience
        self._idle: list[Buffer] = []

    @contextmanager
    def borrow(self, pinned: bool) -> Iterator[Buffer]:
        if not self._vacancies.acquire(timeout=self._patience):
            raise NoFreeBuffer(
                f"Other transfers held every buffer for {self._patience:g} s: raise `buffer_bytes`"
            )
        try:
            buffer = self._take(pinned)
            try:
                yield buffer
            finally:
                self._idle.append(buffer)
        finally:
            self._vacancies.release()

    def clear(self) -> None:
        self._idle.clear()

    def _take(self, pinned: bool) -> Buffer:
        try:
            buffer = self._idle.pop()
        except IndexError:
            pass
        else:
            if buffer.pinned or not pinned:
                return buffer
        if pinned:
            from weightwire.memory.device import allocate_pinned

            address, owner = allocate_pinned(self.slot_bytes)
            return Buffer(address, self.slot_bytes, owner, pinned)
        pages = allocate(self.slot_bytes)
        return Buffer(pages.ctypes.data, self.slot_bytes, pages, pinned)
