"""Reading a cold file round the page cache, whose upkeep costs more than a fast disk does.

A slow disk is read through the cache all the same, for then the next start needs no disk at all.
"""

import errno
import fcntl
import os
import random
import time
from collections.abc import Callable
from contextlib import ExitStack

from weightwire.layout.columns import Ints
from weightwire.memory.buffers import BufferPool, NoFreeBuffer
from weightwire.memory.host import ADDRESS_SPACE, copy_bytes

_ALIGNMENT = 4096
_STEP_BYTES = 8 << 20
_LEAST_BYTES = 256 << 10
_FAST_BYTES_PER_SECOND = 1e9
_TRIAL_SECONDS = 0.5


class DirectReads:
    """One pull's. Several threads use it at once."""

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._began: float | None = None
        self._nbytes = 0
        self._is_worth_it = hasattr(os, "O_DIRECT") and hasattr(os, "RWF_NOWAIT")

    def open(
        self, stack: ExitStack, fd: int, start: int, end: int
    ) -> Callable[[Ints], None] | None:
        """A stream of that range, or `None` where a plain read is better. It may alter `fd`."""
        if end - start < _LEAST_BYTES or not self._is_worth_it:
            return None
        if is_cached(fd, start, end) is not False:
            return None
        return self.stream(stack, fd, start, end) if self._keeps_up() else None

    def stream(
        self, stack: ExitStack, fd: int, start: int, end: int
    ) -> Callable[[Ints], None] | None:
        try:
            buffer = stack.enter_context(self._pool.borrow(False, _STEP_BYTES))
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        except (NoFreeBuffer, OSError):  # Not every file system can.
            return None
        position = loaded_from = loaded_to = start

        def load() -> None:
            nonlocal loaded_from, loaded_to
            first = position - position % _ALIGNMENT
            count = min(-(-(end - first) // _ALIGNMENT) * _ALIGNMENT, buffer.nbytes)
            moved = self._read(fd, ADDRESS_SPACE[buffer.address : buffer.address + count], first)
            if first + moved <= position:
                raise EOFError
            loaded_from, loaded_to = first, first + moved

        def stream(runs: Ints) -> None:
            nonlocal position
            for address, length in runs.tolist():
                while length:
                    if position == loaded_to:
                        load()
                    count = min(length, loaded_to - position)
                    copy_bytes(address, buffer.address + position - loaded_from, count)
                    address, length, position = address + count, length - count, position + count

        return stream

    def _read(self, fd: int, room: memoryview, position: int) -> int:
        try:
            moved = os.preadv(fd, [room], position)
        except OSError as error:
            if error.errno != errno.EINVAL:  # That one means that it needs another alignment.
                raise
            self._is_worth_it = False
            fcntl.fcntl(fd, fcntl.F_SETFL, 0)
            moved = os.preadv(fd, [room], position)
        self._nbytes += moved
        return moved

    def _keeps_up(self) -> bool:
        self._began = self._began or time.monotonic()
        seconds = time.monotonic() - self._began
        if seconds > _TRIAL_SECONDS and self._nbytes < _FAST_BYTES_PER_SECOND * seconds:
            self._is_worth_it = False
        return self._is_worth_it


def is_cached(fd: int, start: int, end: int) -> bool | None:
    """Asking brings a page in, so each asks about another. `None` where it cannot be told."""
    try:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        os.preadv(fd, [bytearray(1)], random.randrange(start, end), os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return None
    finally:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_NORMAL)
    return True
