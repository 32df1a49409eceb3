"""Files as memory. Python's own `mmap` keeps a descriptor for each, and a folder has thousands."""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_libc.mmap.restype = c_int64
_libc.munmap.argtypes = (c_void_p, c_size_t)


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
