"""weightwire's own disk cache: an ordinary folder for each version, within a limit on their size.

Whoever uses an entry holds a shared lock on it, and removing it takes the exclusive one. Entries
are opened, sized and removed only under the lock of the whole cache.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from weightwire.documents import is_size, parse_json
from weightwire.errors import InvalidInput, Unavailable, first_few
from weightwire.settings import Settings
from weightwire.storage.disk.locks import FileLock
from weightwire.storage.fetching.journal import Journal, key_of
from weightwire.storage.names import WORK, is_safe
from weightwire.telemetry import format_bytes

FORMAT_VERSION = 1

_RECORD, _USERS = f"{WORK}/entry.json", f"{WORK}/users"
_TRASH = ".removed-"


class Entry(NamedTuple):
    path: Path
    model: str
    version: str
    files: dict[str, int]  # The size of each that it has, or has room for.
    used_at: float

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())

    def missing(self) -> list[str]:
        return [name for name in self.files if not (self.path / name).is_file()]

    def damaged(self) -> list[str]:
        """The files whose bytes are not those that were fetched."""
        journal = Journal(self.path / WORK / "journal")
        present = sorted(self.files.keys() - self.missing())
        return [name for name in present if not journal.vouches_for(name, self.path / name)]


class Lease:
    """Keeps an entry from being removed, until it is closed or dropped."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, FileLock(path / _USERS)
        self._lock.try_to_take(
            shared=True
        )  # Only a holder of the cache's lock could be in the way.

    def close(self) -> None:
        """An entry counts as used until now."""
        if self._lock.close.alive:
            with contextlib.suppress(OSError):
                os.utime(self.path / _RECORD)
        self._lock.close()


class Cache:
    def __init__(self, settings: Settings) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.root = Path(settings.cache_dir or Path(home, "weightwire")).absolute()
        self._settings = settings

    @property
    def limit(self) -> int:
        nearest = next(path for path in (self.root, *self.root.parents) if os.path.exists(path))
        return self._settings.cache_bytes or shutil.disk_usage(nearest).total // 2

    def has(self, model: str, version: str) -> bool:
        return _read(self._path_of(model, version)) is not None

    def enter(self, model: str, version: str) -> Lease:
        path = self._path_of(model, version)
        with self._locked():
            for entry in self._entries():  # Those whose fetch failed before it began.
                if not (entry.files or _is_in_use(entry)):
                    self._remove(entry)
            (path / WORK).mkdir(parents=True, exist_ok=True)
            _save(_read(path) or Entry(path, model, version, {}, 0))
            return Lease(path)

    def reserve(
        self, lease: Lease, files: Mapping[str, int], before_evicting: Callable[[], None]
    ) -> None:
        """Make room for these files of an entry, by removing the least lately used others."""
        with self._locked():
            entries = self._entries()
            if (ours := next((e for e in entries if e.path == lease.path), None)) is None:
                raise Unavailable(
                    f"{str(lease.path)!r} was removed while it was in use: fetch again, and make "
                    "room only with `weightwire cache remove`"
                )
            ours = ours._replace(files=ours.files | dict(files))
            others = [entry for entry in entries if entry.path != lease.path]
            idle = [entry for entry in others if not _is_in_use(entry)]
            busy = [entry for entry in others if entry not in idle]
            if (room := self.limit - ours.nbytes - sum(entry.nbytes for entry in busy)) < 0:
                names = first_few([repr(entry.model) for entry in busy])
                raise InvalidInput(
                    f"{ours.model!r} needs {format_bytes(ours.nbytes)}, and the cache in "
                    f"{str(self.root)!r} is limited to {format_bytes(self.limit)}"
                    + f", part of which is in use for {names}" * bool(busy)
                    + ": raise `cache_bytes` (WEIGHTWIRE_CACHE_BYTES), or choose fewer files"
                )
            doomed = []
            while idle and sum(entry.nbytes for entry in idle) > room:
                doomed.append(idle.pop(0))
            # Others may have filled the disk. But no more goes unless that is enough.
            lacking = ours.nbytes - self._free() - _disk_bytes(ours, *doomed)
            if lacking > 0 and lacking <= _disk_bytes(*idle):
                while lacking > 0:
                    lacking -= _disk_bytes(idle[0])
                    doomed.append(idle.pop(0))
            if doomed:
                before_evicting()
            for entry in doomed:
                self._remove(entry)
            _save(ours)

    def survey(self) -> list[tuple[Entry, bool]]:
        """The least lately used first, each with whether it is in use."""
        if not self.root.is_dir():
            return []
        with self._locked():
            return [(entry, _is_in_use(entry)) for entry in self._entries() if entry.files]

    def remove(self, entry: Entry) -> bool:
        """Returns false for one that is in use."""
        with self._locked():
            if entry.path.exists():
                if _is_in_use(entry):
                    return False
                self._remove(entry)
        return True

    def verify(self, entry: Entry) -> list[str]:
        with self._locked():
            if not entry.path.exists():
                return []
            lock = FileLock(entry.path / _USERS)
            lock.try_to_take(shared=True)
        with closing(lock):
            return entry.damaged()

    def _path_of(self, model: str, version: str) -> Path:
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", model).strip("-")[-80:]
        return self.root / f"{readable}-{key_of(model, version):016x}"

    def _entries(self) -> list[Entry]:
        for trash in self.root.glob(f"{_TRASH}*"):  # A removal was interrupted.
            shutil.rmtree(trash, ignore_errors=True)
        return sorted(filter(None, map(_read, self.root.iterdir())), key=lambda e: e.used_at)

    def _remove(self, entry: Entry) -> None:
        shutil.rmtree(entry.path.rename(self.root / f"{_TRASH}{entry.path.name}"))

    def _free(self) -> int:
        return shutil.disk_usage(self.root).free

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with closing(FileLock(self.root / ".lock")) as lock:
                if (other := lock.take(self._settings.name, self._settings.timeout)) is not None:
                    raise Unavailable(
                        f"{other!r} has kept the cache in {str(self.root)!r} locked for "
                        f"{self._settings.timeout:g} s: stop it, or raise `timeout`"
                    )
                yield
        except OSError as error:
            raise InvalidInput(
                f"The cache in {str(self.root)!r} cannot be used ({error.strerror}): name another "
                "folder in `cache_dir` (WEIGHTWIRE_CACHE_DIR)"
            ) from None


def checked_sizes(sizes: object) -> dict[str, int]:
    """Of files by name, as a record has them. Raises `ValueError`."""
    if not (
        isinstance(sizes, dict) and all(map(is_safe, sizes)) and all(map(is_size, sizes.values()))
    ):
        raise ValueError("it is no list of files")
    return sizes


def _read(path: Path) -> Entry | None:
    """`None` for whatever else somebody keeps there, which is never counted or removed."""
    try:
        if path.is_symlink():
            return None
        saved, used_at = parse_json((path / _RECORD).read_bytes()), (path / _RECORD).stat().st_mtime
        if saved["format"] > FORMAT_VERSION:
            raise InvalidInput(f"{str(path)!r} is in format {saved['format']}: upgrade weightwire")
        files = checked_sizes(saved["files"])
        return Entry(path, str(saved["model"]), str(saved["version"]), files, used_at)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _save(entry: Entry) -> None:
    record = {"model": entry.model, "version": entry.version, "files": entry.files}
    draft = (entry.path / _RECORD).with_suffix(".new")
    with draft.open("w") as file:
        json.dump({"format": FORMAT_VERSION, **record}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(entry.path / _RECORD)


def _is_in_use(entry: Entry) -> bool:
    with closing(FileLock(entry.path / _USERS)) as lock:
        return not lock.try_to_take()


def _disk_bytes(*entries: Entry) -> int:
    total = 0
    for path in (path for entry in entries for path in entry.path.rglob("*")):
        with contextlib.suppress(FileNotFoundError):  # Another fetch of it may be renaming files.
            total += path.lstat().st_blocks * 512
    return total
