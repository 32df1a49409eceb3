"""The Linux calls that Python 3.11 has no functions for."""

import ctypes
import os
import signal

_NEWNS, _NEWNET = 0x20000, 0x40000000
_RECURSIVELY_PRIVATE = 0x4000 | 0x40000
_SET_PARENT_DEATH_SIGNAL = 1

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name, *args):
    if getattr(_libc, name)(*args):
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")


def leave_the_machines_network():
    """Move to an empty network and a private /run, where `ip netns` keeps its names.

    No mistake can then reach the real network, and the kernel removes the whole lab with its
    last process, however that ends.
    """
    _call("unshare", _NEWNS | _NEWNET)
    _call("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVELY_PRIVATE), None)
    _call("mount", b"tmpfs", b"/run", b"tmpfs", ctypes.c_ulong(0), None)


def enter(namespace):
    """What `ip netns exec` does, for a process that has only one thread."""
    with open(f"/run/netns/{namespace}") as file:
        _call("setns", file.fileno(), _NEWNET)
    _call("unshare", _NEWNS)
    _call("mount", b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None)  # UCX looks here.


def die_with_parent():
    _call("prctl", _SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
