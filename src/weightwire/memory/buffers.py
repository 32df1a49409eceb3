"""A bounded set of reusable host buffers, for bytes that a transport cannot use where they lie."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from weightwire.errors import Unavailable
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.memory.host import allocate

MAX_SLOT_BYTES = 32 << 20  # A call this long hides the wait for the GIL that follows it.


class NoFreeBuffer(Unavailable):
    pass


@dataclass(frozen=True, eq=False)
class Buffer:
    address: int
    nbytes: int
    owner: object
    pinned: bool
    whole: "Buffer | None" = None  # For a portion of one.
    handle: bytes = b""  # For one on a GPU: what another process maps it by.


@dataclass(eq=False)
class _Slot:
    portion_bytes: int
    pinned: bool
    free: list[int]  # The offsets of the portions that nobody has.
    borrowers: int = 0
    buffer: Buffer | None = None
    making: threading.Lock = field(default_factory=threading.Lock)


class BufferPool:
    """Buffers are made when first needed, so plain host tensors never cause one."""

    _slots_wanted, _max_slot_bytes = 4, MAX_SLOT_BYTES

    def __init__(self, nbytes: int, patience: float) -> None:
        # A power of two, because torch rounds pinned allocations up to one.
        share = 1 << (max(nbytes // self._slots_wanted, BLOCK_BYTES).bit_length() - 1)
        self.slot_bytes = min(share, self._max_slot_bytes)
        self.slots = max(nbytes // self.slot_bytes, 1)
        self._patience = patience
        self._changed = threading.Condition()
        self._usable = self.slots
        self._lent: list[_Slot] = []
        self._idle: list[Buffer] = []

    @contextmanager
    def borrow(self, pinned: bool, portion_bytes: int = 0) -> Iterator[Buffer]:
        """A whole buffer, or a portion of one, which lets many slow reads run side by side."""
        size = min(portion_bytes or self.slot_bytes, self.slot_bytes)
        with self._changed:
            slot = self._changed.wait_for(lambda: self._find(size, pinned), self._patience)
            if slot is None:
                raise NoFreeBuffer(
                    f"Other transfers held every buffer for {self._patience:g} s: raise "
                    "`buffer_bytes`"
                )
            offset, slot.borrowers = slot.free.pop(), slot.borrowers + 1
        try:
            with slot.making:
                whole = slot.buffer = slot.buffer or self._take(pinned)
            yield (
                whole
                if size == whole.nbytes
                else Buffer(whole.address + offset, size, whole.owner, whole.pinned, whole)
            )
        finally:
            with self._changed:
                slot.free.append(offset)
                slot.borrowers -= 1
                if not slot.borrowers:
                    self._lent.remove(slot)
                    self._idle += filter(None, [slot.buffer])
                    self._trim()
                self._changed.notify_all()

    def set_aside(self, slots: int) -> None:
        """Make do with this many fewer, whose memory is needed elsewhere. 0 ends that."""
        with self._changed:
            self._usable = max(self.slots - slots, 1)
            self._trim()
            self._changed.notify_all()

    def clear(self) -> None:
        self._idle.clear()

    def _find(self, size: int, pinned: bool) -> _Slot | None:
        for slot in self._lent:
            if slot.free and (slot.portion_bytes, slot.pinned) == (size, pinned):
                return slot
        if len(self._lent) >= self._usable:
            return None
        offsets = range(0, self.slot_bytes - size + 1, size)
        self._lent.append(_Slot(size, pinned, list(reversed(offsets))))
        return self._lent[-1]

    def _trim(self) -> None:
        del self._idle[max(self._usable - sum(s.buffer is not None for s in self._lent), 0) :]

    def _take(self, pinned: bool) -> Buffer:
        try:
            buffer = self._idle.pop()
        except IndexError:
            pass
        else:
            if buffer.pinned or not pinned:
                return buffer
        return self._make(pinned)

    def _make(self, pinned: bool) -> Buffer:
        if pinned:
            from weightwire.memory.device import allocate_pinned

            address, owner = allocate_pinned(self.slot_bytes)
            return Buffer(address, self.slot_bytes, owner, pinned)
        pages = allocate(self.slot_bytes)
        return Buffer(pages.ctypes.data, self.slot_bytes, pages, pinned)
