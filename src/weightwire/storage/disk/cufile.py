"""Whether NVIDIA's cuFile would read a file straight into a GPU.

Where it cannot, it does not fail: its compatibility mode reads through host memory, with small
buffers and no overlap. Forbidding that would affect the whole process, so it is foreseen instead.
"""

import ctypes
import fcntl
import os
from pathlib import Path

_DRIVER = Path("/proc/driver/nvidia-fs")
_MOUNTS = Path("/proc/self/mountinfo")
_LIBRARY = "libcufile.so.0"
_IN_MEMORY = ("tmpfs", "ramfs")
# The bits of CUfileDriverStatusFlags, of which each file system needs one.
_DISKS = (4, 5, 6, 7, 8, 11)  # NVMe, NVMe-oF, SCSI, ScaleFlux, NVMesh, NVMe by P2PDMA.
_NEEDS = {
    "ext4": _DISKS,
    "xfs": _DISKS,
    "lustre": (0,),
    "wekafs": (1,),
    "nfs": (2,),
    "nfs4": (2,),
    "gpfs": (3,),
    "beegfs": (9,),
    "scatefs": (12,),
}


class NotDirect(Exception):
    """The text says why, and what to do about it."""


class _Properties(ctypes.Structure):
    """CUfileDrvProps_t."""

    _fields_ = (
        ("version", ctypes.c_uint * 2),
        ("sizes", ctypes.c_size_t * 2),
        ("status_flags", ctypes.c_uint),
        ("rest", ctypes.c_uint * 64),  # With room for what later versions add.
    )


def is_expected() -> bool:
    """Whether this machine has the driver, and its user has not turned direct reads off."""
    return _DRIVER.exists() and os.environ.get("CUFILE_FORCE_COMPAT_MODE", "").lower() != "true"


def is_in_memory(fd: int) -> bool:
    return _file_system(fd) in _IN_MEMORY


def prepare(fd: int) -> None:
    """Once cuFile's driver is open. Raises `NotDirect` unless it can read this file directly."""
    kind = _file_system(fd)
    if kind not in _NEEDS:
        raise NotDirect(f"it cannot read the file system ({kind}): use ext4 or XFS on NVMe")
    flags = _status_flags()
    if not any(flags >> bit & 1 for bit in _NEEDS[kind]):
        raise NotDirect(f"cuFile has no direct path to {kind} here: see what `gdscheck -p` says")
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except OSError as error:
        raise NotDirect(
            f"the file cannot be read with O_DIRECT ({error.strerror}): check its mount's options"
        ) from None


def _file_system(fd: int) -> str:
    device = os.fstat(fd).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    for mount in _MOUNTS.read_text(errors="replace").splitlines():
        if (fields := mount.split(" "))[2:3] == [number]:
            return fields[fields.index("-") + 1]
    return "unknown"


def _status_flags() -> int:
    properties = _Properties()
    try:
        failed = ctypes.CDLL(_LIBRARY).cuFileDriverGetProperties(ctypes.byref(properties))
    except OSError as error:
        raise NotDirect(f"cuFile cannot be loaded ({error}): install libcufile") from None
    if failed:
        raise NotDirect(f"cuFile gave error {failed}: see what `gdscheck -p` says")
    return int(properties.status_flags)
