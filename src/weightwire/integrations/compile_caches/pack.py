"""A snapshot of a cache's files, as two: their bytes end to end, and an index.

A held folder costs a mapping and a flush for each file, and a cache has tens of thousands. Nor does
it carry the times that ninja compares, or modes.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from weightwire.documents import parse_json
from weightwire.errors import InvalidInput
from weightwire.integrations.compile_caches.live import Found, being_written
from weightwire.storage.names import require_safe

DATA, INDEX = "data", "index.json"


class Packed(NamedTuple):
    offset: int
    size: int
    mtime_ns: int
    executable: bool


def write_pack(folder: Path, files: Mapping[str, Found]) -> int:
    """Returns how many of the files were finished, and so are in it.

    A file that was unfinished when it was listed is either still open, or has changed since. What
    lies beside it stays out too, lest a marker vouch for it.
    """
    paths = {found.path for found in files.values()}
    unsettled = {os.path.dirname(path) for path in being_written() & paths}
    index: dict[str, Packed] = {}
    with open(folder / DATA, "wb", buffering=0) as data:
        for name, found in sorted(files.items()):
            offset, beside = data.tell(), os.path.dirname(found.path)
            if beside not in unsettled and _append(data.fileno(), found):
                index[name] = Packed(offset, found.size, found.mtime_ns, found.executable)
            else:
                unsettled.add(beside)
    kept = {n: at for n, at in index.items() if os.path.dirname(files[n].path) not in unsettled}
    (folder / INDEX).write_text(json.dumps(kept))
    return len(kept)


def read_index(folder: Path) -> dict[str, Packed]:
    """It comes from a peer, so nothing in it may lead out of a folder or of the data."""
    try:
        listed = parse_json((folder / INDEX).read_bytes())
        index = {
            name: Packed(int(offset), int(size), int(mtime_ns), bool(executable))
            for name, (offset, size, mtime_ns, executable) in listed.items()
        }
        size = (folder / DATA).stat().st_size
        for name, at in index.items():
            is_inside = 0 <= at.offset <= at.offset + at.size <= size
            if "/" not in name or not is_inside or abs(at.mtime_ns) >= 2**63:
                raise ValueError(name)
    except (FileNotFoundError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise InvalidInput(
            f"A peer's snapshot is not one of a compile cache ({repr(error)[:200]}): publish "
            "nothing else under its model's name"
        ) from None
    require_safe(list(index), "A peer's compile cache")
    return index


def copy_range(target: int, source: int, offset: int, count: int) -> bool:
    """Returns whether the source had all those bytes."""
    while count and (sent := os.sendfile(target, source, offset, count)):
        offset, count = offset + sent, count - sent
    return not count


def _append(data: int, found: Found) -> bool:
    try:
        fd = os.open(found.path, os.O_RDONLY | os.O_NOFOLLOW)
    except (FileNotFoundError, PermissionError):
        return False
    try:
        return copy_range(data, fd, 0, found.size) and Found.at(found.path, os.fstat(fd)) == found
    finally:
        os.close(fd)
