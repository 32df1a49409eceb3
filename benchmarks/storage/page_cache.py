"""Makes files cold."""

import ctypes
import mmap
import os

import numpy as np

from benchmarks.swarm.lab import Failed

_libc = ctypes.CDLL(None, use_errno=True)


def evict(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if pages := _cached_pages(file):
                raise Failed(f"{pages} pages of {path!r} stay in memory: name a --folder on a disk")


def _cached_pages(file):
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        if _libc.mincore(address, ctypes.c_size_t(len(mapping)), pages.ctypes):
            raise Failed(f"mincore: {os.strerror(ctypes.get_errno())}")
    return np.count_nonzero(pages & 1)
