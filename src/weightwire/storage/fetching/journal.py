"""The digest of every block that fetches have put into a folder.

It is believed only as far as the bytes bear it out, so it needs no `fsync`, and losing it costs
only a download. After an 8-byte mark with the format's version, each record is four little-endian
64-bit numbers: a hash of the file's name, a hash of which file that was, the block, and its digest.
"""

import contextlib
import os
import struct
import threading
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from weightwire.errors import InvalidInput, NotFound, Unavailable
from weightwire.layout.columns import Ints
from weightwire.memory.digests import Digests
from weightwire.storage.disk import local

FORMAT_VERSION = 1

_MARK = struct.Struct("<4sI")
_MAGIC = b"WWJL"
_RECORD_BYTES = 32
_Records = NDArray[np.uint64]


def key_of(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(parts).encode())


class Journal:
    """Only the holder of the folder's lock writes to it. Raises `OSError`."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._is_tidy = False
        try:
            with open(path, "rb", opener=_not_through_links) as file:
                data = file.read()
        except FileNotFoundError:
            data = b""
        magic, version = _MARK.unpack_from(data.ljust(_MARK.size))
        if magic == _MAGIC and version > FORMAT_VERSION:
            raise InvalidInput(f"{str(path)!r} is in format {version}: upgrade weightwire")
        count = (len(data) - _MARK.size) // _RECORD_BYTES if magic == _MAGIC else 0
        records = np.frombuffer(data[_MARK.size :], "<u8", 4 * max(count, 0)).reshape(-1, 4)
        self._parts = [records]
        self._by_name = records[np.argsort(records[:, 0], kind="stable")]
        self._names = np.ascontiguousarray(self._by_name[:, 0])

    def recall(self, name: str, key: int | None, count: int) -> tuple[Ints, Digests]:
        """Which of a file's blocks it had when it was opened, and the last digest of each."""
        hashed = np.uint64(key_of(name))
        first, end = self._names.searchsorted(hashed), self._names.searchsorted(hashed, "right")
        records = self._by_name[first:end][::-1]
        if key is not None:
            records = records[records[:, 1] == np.uint64(key)]
        records = records[records[:, 2] < count]
        blocks, newest = np.unique(records[:, 2], return_index=True)
        return blocks.astype(np.int64), records[newest, 3]

    def vouches_for(self, name: str, path: Path) -> bool:
        """Whether that is a plain file, with just the bytes that were last fetched as `name`."""
        with contextlib.suppress(Unavailable, NotFound):
            with local.opened(path) as fd:
                now = local.digest_file(fd, os.fstat(fd).st_size)
            return not path.is_symlink() and np.array_equal(now, self.recall(name, None, 2**62)[1])
        return False

    def add(self, records: _Records) -> None:
        """From any thread."""
        with self._lock:
            if not self._is_tidy:  # A kill may have left half a record.
                self._rewrite(self._parts[0])
            with open(self._path, "ab", opener=_not_through_links) as file:
                file.write(records.astype("<u8").tobytes())
            self._parts.append(records)

    def keep_only(self, names: _Records, keys: _Records) -> None:
        """Forget the files that these have replaced, and all repeats."""
        records = np.concatenate(self._parts)[::-1]
        records = records[~np.isin(records[:, 0], names) | np.isin(records[:, 1], keys)]
        self._rewrite(records[np.unique(records[:, :3], axis=0, return_index=True)[1]])

    def _rewrite(self, records: _Records) -> None:
        draft = self._path.with_suffix(".new")
        with open(draft, "wb", opener=_not_through_links) as file:
            file.write(_MARK.pack(_MAGIC, FORMAT_VERSION) + records.astype("<u8").tobytes())
        draft.replace(self._path)
        self._is_tidy = True


def _not_through_links(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)
