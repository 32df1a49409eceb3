"""The bytes of runs, copied by the kernel into one buffer, a batch at a time.

OpenSSL must not read a holder's tensors. Memory that was freed, or a file that was cut short, would
kill the process there, where the kernel only says EFAULT. One call also packs many small tensors.
"""

import errno
import os
import socket
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from weightwire.layout.columns import Ints
from weightwire.memory import syscalls


def in_batches(runs: Ints, nbytes: int) -> Iterator[memoryview]:
    """Each lasts until the next is asked for. Raises `OSError`."""
    # With lists and bytes, for numpy would release the GIL to add or to copy.
    ends = list(accumulate(runs[:, 1].tolist()))
    rest = np.frombuffer(bytearray(runs.tobytes()), np.int64).reshape(-1, 2)
    done, total = 0, ends[-1] if ends else 0
    buffer = np.empty(min(nbytes, total), np.uint8)
    target = np.array([[buffer.ctypes.data, len(buffer)]], np.int64)
    while done < total:
        address, length = rest[first := bisect_right(ends, done)].tolist()
        rest[first] = address + length - (left := ends[first] - done), left
        done += (count := _copy(rest[first:], target))
        yield buffer.data[:count]


def _copy(runs: Ints, target: Ints) -> int:
    if syscalls.CAN_READ_PROCESSES:
        try:
            # Not a read. The kernel pins the remote side, which a driver's mapping may not allow.
            return syscalls.write_process(os.getpid(), runs, target)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOSYS):  # A sandbox forbids the call.
                raise
    inlet, outlet = socket.socketpair()
    with inlet, outlet:
        inlet.setblocking(False)
        outlet.setblocking(False)
        syscalls.send(inlet.fileno(), runs)
        return syscalls.receive(outlet.fileno(), target)
