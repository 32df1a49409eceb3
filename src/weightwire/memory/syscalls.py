"""Vectored system calls over *runs*: an n-by-2 array of (address, length), laid out as iovecs.

Python's own wrappers need a buffer object per run, which halves the rate for small tensors. Each
function here makes one call with the GIL released, may move only part, and raises `OSError`.
"""

import ctypes
import errno
import mmap
import os
import socket
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_ulong, c_void_p
from typing import Any

import numpy as np

from weightwire.layout.columns import Ints

_IOV_MAX = 1024
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_MessageHeader = (
    c_size_t * 7
)  # struct msghdr. Only the third and fourth words, the iovecs, are set.
_libc = ctypes.CDLL(None, use_errno=True)


def _bind(name: str, *argtypes: Any) -> Any:
    if (function := getattr(_libc, name, None)) is not None:
        function.argtypes, function.restype = argtypes, c_ssize_t
    return function


_sendmsg = _bind("sendmsg", c_int, c_void_p, c_int)
_recvmsg = _bind("recvmsg", c_int, c_void_p, c_int)
_preadv = _bind("preadv", c_int, c_void_p, c_int, c_int64)
_BETWEEN_PROCESSES = c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong
_process_vm_readv = _bind("process_vm_readv", *_BETWEEN_PROCESSES)
_process_vm_writev = _bind("process_vm_writev", *_BETWEEN_PROCESSES)
_madvise = _bind("madvise", c_void_p, c_size_t, c_int)

CAN_READ_PROCESSES = _process_vm_readv is not None


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For memory that has yet to be touched. It is advice, which a kernel may ignore."""
    if _madvise is not None and hasattr(mmap, "MADV_HUGEPAGE"):
        slack = address % mmap.PAGESIZE
        _madvise(address - slack, nbytes + slack, mmap.MADV_HUGEPAGE)


def send(fd: int, runs: Ints) -> int:
    return _call(_sendmsg, fd, _MessageHeader(0, 0, *_vector(runs)), _NO_SIGPIPE)


def receive(fd: int, runs: Ints) -> int:
    return _call(_recvmsg, fd, _MessageHeader(0, 0, *_vector(runs)), socket.MSG_WAITALL)


def read_file(fd: int, runs: Ints, position: int) -> int:
    return _call(_preadv, fd, *_vector(runs), position)


def read_process(pid: int, runs: Ints, remote: Ints) -> int:
    return _call(_process_vm_readv, pid, *_vector(runs), *_vector(remote), 0)


def write_process(pid: int, runs: Ints, remote: Ints) -> int:
    return _call(_process_vm_writev, pid, *_vector(runs), *_vector(remote), 0)


def total(runs: Ints) -> int:
    # numpy would release the GIL to add, and getting it back from a busy thread takes 5 ms.
    return sum(runs[:, 1].tolist())


def skip(runs: Ints, nbytes: int) -> Ints:
    """The runs that remain after their first `nbytes` bytes."""
    ends = np.cumsum(runs[:, 1])
    first = int(np.searchsorted(ends, nbytes, side="right"))
    rest = runs[first:].copy()
    if len(rest):
        moved = nbytes - (ends[first] - rest[0, 1])
        rest[0] += (moved, -moved)
    return rest


def _vector(runs: Ints) -> tuple[int, int]:
    assert runs.flags.c_contiguous and runs.dtype == np.int64
    return runs.ctypes.data, min(len(runs), _IOV_MAX)


def _call(function: Any, *arguments: object) -> int:
    while (moved := function(*arguments)) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(moved)
