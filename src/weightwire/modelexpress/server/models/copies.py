"""A cache entry's files. No byte is read from one without being compared with the journal."""

import os
import stat
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import xxhash

from weightwire.errors import Unavailable
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.memory.digests import Digests
from weightwire.storage.disk import local
from weightwire.storage.fetching.journal import Journal
from weightwire.storage.names import WORK


class Damaged(Unavailable):
    """Fetching it again mends it."""


def is_there(folder: Path, name: str, size: int) -> bool:
    """As far as can be told without reading it."""
    try:
        status = (folder / name).lstat()
        is_whole = stat.S_ISREG(status.st_mode) and status.st_size == size
        return is_whole and _digests(folder, name, size) is not None
    except OSError:
        return False


def read(folder: Path, name: str, size: int, start: int, step: int) -> Iterator[bytes]:
    """From `start` on, `step` bytes at a time. Both are whole blocks."""
    path = folder / name
    try:
        if (digests := _digests(folder, name, size)) is None:
            raise Damaged(f"{str(path)!r} has lost its digests")
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            for offset in range(start, size, step):
                data = os.pread(fd, count := min(step, size - offset), offset)
                if len(data) != count or not _matches(data, digests[offset // BLOCK_BYTES :]):
                    raise Damaged(f"{str(path)!r} has changed since it was downloaded")
                yield data
        finally:
            os.close(fd)
    except OSError as error:
        raise Damaged(f"{str(path)!r} cannot be read ({error.strerror})") from None


def _matches(data: bytes, digests: Digests) -> bool:
    view = memoryview(data)
    return all(
        xxhash.xxh3_64_intdigest(view[start : start + BLOCK_BYTES]) == int(digests[number])
        for number, start in enumerate(range(0, len(data), BLOCK_BYTES))
    )


def _digests(folder: Path, name: str, size: int) -> Digests | None:
    path, count = folder / WORK / "journal", -(-size // BLOCK_BYTES)
    stamp = local.stamp_of(path.stat()) if path.exists() else ""
    digests = _journal(path, stamp).recall(name, None, count)[1]
    return digests if len(digests) == count else None


@lru_cache(maxsize=4)
def _journal(path: Path, stamp: str) -> Journal:
    """A large model's is megabytes long, so its streams share one copy until it changes."""
    return Journal(path)
