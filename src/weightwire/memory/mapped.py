"""Files as memory. Python's own `mmap` keeps a descriptor for each, and a folder has thousands."""

import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from weightwire.layout.columns import ints
from weightwire.memory import syscalls
from weightwire.memory.host import copy_bytes

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_libc.mmap.restype = c_int64
_libc.munmap.argtypes = (c_void_p, c_size_t)


class CutShort(Exception):
    """A mapped file no longer has these bytes."""


def copy_carefully(target: int, source: int, count: int) -> None:
    """Through the kernel, where a page that has gone is an error and not a SIGBUS."""
    try:
        moved = syscalls.read_process(os.getpid(), ints([(target, count)]), ints([(source, count)]))
    except OSError as error:
        if error.errno == errno.EFAULT:
            raise CutShort from None
        moved = count  # A sandbox forbids the call.
        copy_bytes(target, source, count)
    if moved != count:
        raise CutShort


@contextmanager
def careful_copy_of(start: int, end: int) -> Iterator[int]:
    scratch = np.empty(end - start, dtype=np.uint8)
    copy_carefully(scratch.ctypes.data, start, end - start)
    yield scratch.ctypes.data


class MappedFile:
    """Shares its pages with the kernel's cache, for as long as it lives. Raises `OSError`."""

    def __init__(self, fd: int, path: Path, size: int, *, writable: bool = False) -> None:
        self.path, self.size = path, size
        self.status = os.fstat(fd)
        length = max(size, 1)  # An empty file still needs an address of its own.
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self.address = int(_libc.mmap(None, length, access, mmap.MAP_SHARED, fd, 0))
        if self.address == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code), str(path))
        weakref.finalize(self, _libc.munmap, self.address, length).atexit = False

    def renamed(self, path: Path) -> None:
        self.path, self.status = path, path.stat()

    def is_intact(self) -> bool:
        """False once it is cut short, when touching its end would kill the process."""
        try:
            now = self.path.stat()
        except OSError:
            return True  # Its pages outlive its name.
        return not os.path.samestat(now, self.status) or now.st_size >= self.size
