"""What no input may make a parser do. Each guard raises `Breach`, which no parser catches."""

import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

MAX_CPU_SECONDS = 2  # Of the process and not the clock, which is steady on a loaded machine.
MAX_RESIDENT_BYTES = 256 << 20
MAX_RESERVED_BYTES = 4 << 30  # More is a `MemoryError`. Threads reserve much of this.
HANG_SECONDS = 30  # libFuzzer ends an input that takes longer by the clock.

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_PATHS = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.rename": 2, "os.link": 2}
_DIALS = ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname")


class Breach(BaseException):
    pass


def confine(folder: str) -> None:
    """From now on this process writes only in the folder, and dials nobody."""

    def audit(event, arguments):
        if event in _DIALS:
            raise Breach(f"{event} was called")
        count = arguments[2] & _WRITES and 1 if event == "open" else _PATHS.get(event, 0)
        for path in arguments[:count]:
            if not isinstance(path, int) and not is_inside(os.path.abspath(os.fsdecode(path))):
                raise Breach(f"{event} of {path!r}, which is outside its folder")

    def is_inside(path):
        return f"{path}/".startswith(f"{folder}/") or folder.startswith(f"{path}/")

    sys.dont_write_bytecode = True
    sys.addaudithook(audit)
    with open("/proc/self/statm") as sizes:
        most = int(sizes.read().split()[0]) * resource.getpagesize() + MAX_RESERVED_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


@contextmanager
def capped() -> Iterator[None]:
    """Around one input."""
    began, peak = time.process_time(), _peak_bytes()
    try:
        yield
    finally:
        if _peak_bytes() - peak > MAX_RESIDENT_BYTES:
            raise Breach(f"it took over {MAX_RESIDENT_BYTES >> 20} MiB")
        if time.process_time() - began > MAX_CPU_SECONDS:
            raise Breach(f"it took over {MAX_CPU_SECONDS} s")


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
