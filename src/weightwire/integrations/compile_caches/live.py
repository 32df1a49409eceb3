"""A cache's live folders, which tools may be writing to: what is in them, and what is finished.

A file is named by its folder's label and its path below that, the same on every host.
"""

import contextlib
import fnmatch
import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from weightwire.integrations.compile_caches.facts import digest
from weightwire.integrations.compile_caches.table import TRANSIENT, Tool
from weightwire.storage.names import is_safe


class Found(NamedTuple):
    path: str
    size: int
    mtime_ns: int
    executable: bool

    @classmethod
    def at(cls, path: str, status: os.stat_result) -> "Found":
        return cls(path, status.st_size, status.st_mtime_ns, bool(status.st_mode & stat.S_IXUSR))


def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))


class LiveFolders:
    def __init__(self, tool: Tool, key: Mapping[str, str], not_below: Path) -> None:
        self.roots: dict[str, Path] = {}
        self.too_wide: list[Path] = []
        private = [Path(p).resolve() for p in (os.path.expanduser("~"), tempfile.gettempdir())]
        for label, path, movable in tool.folders(key):
            real = Path(os.path.realpath(path))
            if any(folder.is_relative_to(real) for folder in private):
                self.too_wide.append(path)
            else:  # Only a host with the same path knows the label of one that cannot move.
                self.roots[label if movable else f"{label}@{digest(str(path))}"] = real
        self._elsewhere = {os.path.realpath(not_below), *map(str, self.roots.values())}
        self._left_out = any_of(TRANSIENT + tool.left_out)

    def files(self) -> dict[str, Found]:
        """This user's regular files. Whatever else lies there is not ours to hand on as code."""
        return {
            name: found
            for label, root in self.roots.items()
            for name, found in self._walk(label, str(root))
        }

    def _walk(self, prefix: str, folder: str) -> Iterator[tuple[str, Found]]:
        try:
            entries = list(os.scandir(folder))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return
        for entry in entries:
            if self._left_out.match(entry.name) or not is_safe(name := f"{prefix}/{entry.name}"):
                continue
            with contextlib.suppress(FileNotFoundError, PermissionError):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode) and entry.path not in self._elsewhere:
                    yield from self._walk(name, entry.path)
                elif stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                    yield name, Found.at(entry.path, status)


def being_written() -> set[str]:
    """The paths that a process has open for writing, as a linker has its unfinished output."""
    paths = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            for entry in list(os.scandir(f"/proc/{pid}/fd")):
                with contextlib.suppress(OSError):
                    if entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        paths.add(os.readlink(entry.path))
    return paths
