"""Reading one local file. It is read, not mapped: one that shrinks under a mapping kills us."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from weightwire.errors import NotFound, Unavailable
from weightwire.layout.blocks import BLOCK_BYTES, Blocks, batches
from weightwire.layout.columns import Ints, ints
from weightwire.memory import syscalls
from weightwire.memory.digests import XXH3, Digests, digest_runs
from weightwire.memory.lanes import run_lanes, usable_cores
from weightwire.storage.base import Stream
from weightwire.storage.retrier import Retrier, changed

_DIGEST_STEP_BYTES = 4 * BLOCK_BYTES
_MAX_DIGEST_LANES = 8


def stamp_of(status: os.stat_result) -> str:
    """What any write to a file changes. `ctime` does even when a copy preserves `mtime`."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


@contextmanager
def opened(path: Path, stamp: str = "") -> Iterator[int]:
    """Raises `Unavailable` unless the file has the stamp throughout, or else its first one."""
    shown = repr(str(path))
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Or opening a pipe would block.
    except OSError as error:
        raise Unavailable(f"{shown} cannot be read: {error.strerror}") from None
    try:
        if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
            raise NotFound(f"{shown} is not a file: download it again")
        if (stamp := stamp or stamp_of(status)) != stamp_of(status):
            raise EOFError
        yield fd
        if stamp_of(os.fstat(fd)) != stamp:
            raise EOFError
    except EOFError:
        raise changed(shown) from None
    except OSError as error:
        raise Unavailable(f"{shown} cannot be read: {error.strerror}") from None
    finally:
        os.close(fd)


@contextmanager
def reading(path: Path, stamp: str, start: int, end: int, retrier: Retrier) -> Iterator[Stream]:
    def stream(runs: Ints) -> None:
        nonlocal start
        start = _read_runs(fd, start, runs)

    with opened(path, stamp) as fd, ExitStack() as stack:
        yield (retrier.direct and retrier.direct.open(stack, fd, start, end)) or stream


def digest_file(fd: int, size: int, blocks: Ints | None = None) -> Digests:
    """Of some blocks, or all. Raises `EOFError` if the file is shorter."""
    table = Blocks(ints([size]))
    numbers = np.arange(len(table), dtype=np.int64) if blocks is None else blocks
    digests = np.empty(len(numbers), dtype=np.uint64)

    def digest(batch: slice) -> None:
        lengths = table.length[numbers[batch]]
        scratch = np.empty(int(lengths.sum()), dtype=np.uint8)
        runs = np.column_stack((scratch.ctypes.data + np.cumsum(lengths) - lengths, lengths))
        for place, start in enumerate(table.start[numbers[batch]].tolist()):
            _read_runs(fd, start, runs[place : place + 1])
        digests[batch] = digest_runs(XXH3, runs)

    lanes = min(2 * usable_cores(), _MAX_DIGEST_LANES)
    run_lanes(batches(table.length[numbers], _DIGEST_STEP_BYTES), digest, lanes)
    return digests


def _read_runs(fd: int, position: int, runs: Ints) -> int:
    end = position + syscalls.total(runs)
    while True:
        if not (moved := syscalls.read_file(fd, runs, position)):
            raise EOFError
        if (position := position + moved) == end:
            return end
        runs = syscalls.skip(runs, moved)
