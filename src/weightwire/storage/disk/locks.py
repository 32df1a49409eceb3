"""Locks between processes. The kernel frees them when a process dies, however it dies."""

import contextlib
import fcntl
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path

_POLL_SECONDS = 0.02


class FileLock:
    """Closing it, or dropping it, frees it. Raises `OSError`."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        self.close = weakref.finalize(self, _free, self._fd, os.getpid())

    def try_to_take(self, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(self._fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def take(self, who: str, patience: float, progress: Callable[[], object] = int) -> str | None:
        """Waits while `progress` keeps changing. Returns who has it, if it was not to be had."""
        seen, deadline = progress(), time.monotonic() + patience
        while not self.try_to_take():
            if seen != (seen := progress()):
                deadline = time.monotonic() + patience
            elif time.monotonic() >= deadline:
                return os.pread(self._fd, 256, 0).decode(errors="replace").strip()
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):  # A full disk must not stop those who would free it.
            os.pwrite(self._fd, who.encode()[:256].ljust(256), 0)
        return None


def _free(fd: int, pid: int) -> None:
    if os.getpid() == pid:  # Closing alone would leave it with any child that we have forked.
        fcntl.flock(fd, fcntl.LOCK_UN)
    os.close(fd)
