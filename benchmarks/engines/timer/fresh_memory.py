"""A hypervisor may take free pages back, and faulting those in would be most of any load's time."""

import mmap
import os
import time


def warm():
    """Has the host back as many free pages as a load will take. Returns how long that took."""
    began, size = time.perf_counter(), int(os.environ["BENCH_WARM_BYTES"])
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as pages:
        pages.madvise(mmap.MADV_HUGEPAGE, 0, size // 2 // mmap.PAGESIZE * mmap.PAGESIZE)
        for start in range(0, size, mmap.PAGESIZE):
            pages[start] = 1
    return time.perf_counter() - began
