"""A folder as a destination.

- A file fills under another name, in `.weightwire`, with all its space reserved. It gets its real
  name only once every wanted file is whole and on the disk. No file is ever written under that.
- One fetch at a time works in a folder. The next finds the work done, or takes it up.
- Nothing is written through a link.
"""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from weightwire.errors import InvalidInput, Unavailable, first_few
from weightwire.layout.columns import Ints, ints
from weightwire.layout.manifest import Manifest
from weightwire.memory.base import Memory, Placement
from weightwire.memory.digests import Digests
from weightwire.memory.lanes import run_lanes
from weightwire.memory.mapped import MappedFile
from weightwire.storage.disk import local
from weightwire.storage.disk.locks import FileLock
from weightwire.storage.fetching.journal import Journal, key_of
from weightwire.storage.fetching.leftovers import fetched_into, sweep
from weightwire.storage.hub.hashes import mismatched
from weightwire.storage.names import WORK, Choice
from weightwire.telemetry import format_bytes

_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SYNC_LANES = 8
_ABANDONED_SECONDS = 7 * 86400
_NO_BLOCKS, _NO_DIGESTS = np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.uint64)


class Spot(NamedTuple):
    """Where one file goes, below the destination's root."""

    path: str
    tag: str  # With its name and size, this says which bytes it is.
    link: str = ""  # Where a link to it goes.
    ready: Path | None = None  # A copy that is known to be right, and is used where it lies.
    stamp: str = ""  # What that copy must still have, if anything.
    hash: str = ""  # The Hub's, which a new file must have.


@dataclass
class _Item:
    name: str
    spot: Spot
    key: int
    mapped: MappedFile
    blocks: Ints  # Those that it has already.
    digests: Digests
    is_new: bool = False


class FolderDestination:
    """Call `locked`, and inside that `open`, `note` for the blocks that arrive, and `install`."""

    def __init__(
        self, root: Path, spot_for: Callable[[str, int, str], Spot], *, read_only: bool = False
    ) -> None:
        """`spot_for` takes a file's name, its size and its version's content id."""
        self.root, self._work = root, root / WORK
        self._spot_for = spot_for
        self._unwritable = OSError(errno.EROFS, "it is the source") if read_only else None
        self._items: list[_Item] = []

    @contextmanager
    def locked(self, who: str, patience: float) -> Iterator[None]:
        """A folder that cannot be written to still serves, if it has all that is wanted."""
        with ExitStack() as stack:
            with self._explained():
                lock = None if self._unwritable else self._make_lock()
                if lock is not None:
                    stack.callback(lock.close)
                    if (other := lock.take(who, patience, self._progress)) is not None:
                        raise Unavailable(
                            f"The fetch of {other!r} into {str(self.root)!r} has made no progress "
                            f"for {patience:g} s: stop it, or raise `timeout`"
                        )
            try:
                yield
            finally:
                self._items = []

    def open(
        self, wanted: Manifest, content: str, *, digest_all: bool
    ) -> tuple[Memory, Ints, Digests]:
        """Also returns the blocks that are there already, with digests that are real if asked."""
        self._wanted, sizes = wanted, wanted.own_bytes.tolist()
        spots = list(map(self._spot_for, wanted.names, sizes, repeat(content)))
        keys = list(map(key_of, wanted.names, sizes, (spot.tag for spot in spots)))
        self._hashes = np.array([list(map(key_of, wanted.names)), keys], dtype=np.uint64)
        files = list(zip(wanted.names, sizes, spots, keys, wanted.blocks.count, strict=True))
        with self._explained():
            self._journal = Journal(self._work / "journal")
            if self._unwritable is None:
                fetched_into(self.root)  # A later format is refused before any file is replaced.
            for spot in spots:
                self._require_room_for(spot)
            found = [self._present(*file, digest_all) for file in files]
            if not all(found):
                if self._unwritable is not None:
                    raise self._unwritable
                self._remove_stale_parts({self._part(name, key) for name, _, _, key, _ in files})
            with ExitStack() as on_failure:
                self._items = [
                    item or self._begin(*file, on_failure)
                    for item, file in zip(found, files, strict=True)
                ]
                on_failure.pop_all()
        mapped, firsts = [item.mapped for item in self._items], wanted.blocks.first.tolist()
        blocks = [item.blocks + first for item, first in zip(self._items, firsts, strict=True)]
        digests = np.concatenate([item.digests for item in self._items])
        return _memory_of(wanted, mapped), np.concatenate(blocks), digests

    def note(self, blocks: Ints, digests: Digests) -> None:
        table = self._wanted.blocks
        rows = table.row[blocks]
        numbers = (blocks - table.first[rows]).astype(np.uint64)
        self._journal.add(np.column_stack((*self._hashes[:, rows], numbers, digests)))

    @property
    def replaced(self) -> set[Path]:
        return {self.root / item.spot.path for item in self._items if item.is_new}

    @property
    def held(self) -> set[Path]:
        return self.replaced | {item.mapped.path for item in self._items if not item.is_new}

    def read(self, name: str) -> bytes:
        """A wanted file, once it has come."""
        with self._explained():
            return self._items[self._wanted.row_of[name]].mapped.path.read_bytes()

    def require_hashes(self) -> None:
        new = {item.mapped.path: item for item in self._items if item.is_new}
        if wrong := mismatched([(path, item.spot.hash) for path, item in new.items()]):
            for path in wrong:
                path.unlink()
            names = first_few(sorted(repr(new[path].name) for path in wrong))
            raise Unavailable(
                f"What came as {names} does not have the hash that the Hub lists: fetch again, and "
                "if it recurs, suspect the mirror or the peer"
            )

    def install(self) -> None:
        new = [item for item in self._items if item.is_new]
        with self._explained():
            run_lanes([item.mapped.path for item in new], _flush, _SYNC_LANES)
            # Whoever waits for a config or an index then finds the weights there too.
            for item in sorted(new, key=lambda item: item.name.endswith(".json")):
                path = PurePosixPath(item.spot.path)
                with self._folder(str(path.parent), create=True) as folder:
                    os.rename(item.mapped.path, path.name, dst_dir_fd=folder)
                item.mapped.renamed(self.root / path)
            for item in self._items:
                if item.spot.link:
                    self._link(item)
            if new:
                self._journal.keep_only(*self._hashes)

    def sweep(self, model: str, catalog: Manifest, choice: Choice) -> None:
        def remove(name: str) -> None:
            path = PurePosixPath(name)
            with self._folder(str(path.parent), create=False) as folder:
                os.unlink(path.name, dir_fd=folder)

        if self._unwritable is None:
            with self._explained():
                sweep(self.root, model, catalog, choice, remove)

    def _make_lock(self) -> FileLock | None:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with self._folder(WORK, create=True):
                return FileLock(self._work / "lock")
        except OSError as error:
            if error.errno not in _READ_ONLY:
                raise
            self._unwritable = error
            return None

    def _present(
        self, name: str, size: int, spot: Spot, key: int, count: int, digest_all: bool
    ) -> _Item | None:
        every = np.arange(count, dtype=np.int64)
        if spot.ready is not None:
            with local.opened(spot.ready, spot.stamp) as fd:
                digests = local.digest_file(fd, size) if digest_all else every.astype(np.uint64)
                return _Item(name, spot, key, MappedFile(fd, spot.ready, size), every, digests)
        path, (blocks, digests) = self.root / spot.path, self._journal.recall(name, key, count)
        with contextlib.suppress(FileNotFoundError, Unavailable):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and (status.st_size, len(blocks)) == (size, count):
                with local.opened(path, local.stamp_of(status)) as fd:
                    if np.array_equal(local.digest_file(fd, size), digests):
                        return _Item(name, spot, key, MappedFile(fd, path, size), every, digests)
        return None

    def _begin(
        self, name: str, size: int, spot: Spot, key: int, count: int, on_failure: ExitStack
    ) -> _Item:
        path, blocks, digests = self._part(name, key), _NO_BLOCKS, _NO_DIGESTS
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            if os.fstat(fd).st_size == size:
                blocks, digests = self._journal.recall(name, key, count)
                right = local.digest_file(fd, size, blocks) == digests
                blocks, digests = blocks[right], digests[right]
            else:
                os.ftruncate(fd, 0)
            if not len(blocks):
                on_failure.callback(path.unlink)
            if size:  # A full disk is then an error here, and not a SIGBUS later.
                os.posix_fallocate(fd, 0, size)
            mapped = MappedFile(fd, path, size, writable=True)
        finally:
            os.close(fd)
        return _Item(name, spot, key, mapped, blocks, digests, is_new=True)

    def _link(self, item: _Item) -> None:
        link, draft = PurePosixPath(item.spot.link), self._work / "link"
        if not item.is_new and os.path.realpath(self.root / link) == os.path.realpath(
            item.mapped.path
        ):
            return
        draft.unlink(missing_ok=True)
        draft.symlink_to(os.path.relpath(item.spot.path, link.parent))
        with self._folder(str(link.parent), create=True) as folder:
            os.rename(draft, link.name, dst_dir_fd=folder)

    def _require_room_for(self, spot: Spot) -> None:
        for path in filter(None, (spot.link, "" if spot.ready else spot.path)):
            folder = str(PurePosixPath(path).parent)
            with contextlib.suppress(FileNotFoundError), self._folder(folder, create=False):
                if stat.S_ISDIR((self.root / path).lstat().st_mode):
                    raise InvalidInput(
                        f"{str(self.root / path)!r} is a folder, where a file must go: move it away"
                    )

    @contextmanager
    def _folder(self, path: str, *, create: bool) -> Iterator[int]:
        """Walks down one name at a time, so that no link is followed even if one appears now."""
        with ExitStack() as stack:
            stack.callback(os.close, fd := os.open(self.root, os.O_RDONLY | os.O_DIRECTORY))
            for depth, part in enumerate(parts := PurePosixPath(path).parts):
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(part, dir_fd=fd)
                try:
                    fd = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                except NotADirectoryError:
                    raise InvalidInput(
                        f"{str(self.root.joinpath(*parts[: depth + 1]))!r} is a link or a file, "
                        "where a folder must go: move it away, or fetch into another folder"
                    ) from None
                stack.callback(os.close, fd)
            yield fd

    def _part(self, name: str, key: int) -> Path:
        return self._work / f"{key_of(name):016x}-{key:016x}.part"

    def _remove_stale_parts(self, ours: set[Path]) -> None:
        """Those of other files may be wanted again, by the fetch that was interrupted."""
        names = {path.name.partition("-")[0] for path in ours}
        for path in set(self._work.glob("*.part")) - ours:
            is_old = time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS
            if is_old or path.name.partition("-")[0] in names:
                path.unlink()

    def _progress(self) -> object:
        with contextlib.suppress(FileNotFoundError):
            return local.stamp_of((self._work / "journal").stat())
        return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            shown = repr(str(self.root))
            if error.errno in _FULL:
                status = os.statvfs(self.root if self.root.exists() else self.root.parent)
                free = format_bytes(status.f_bavail * status.f_frsize)
                raise InvalidInput(
                    f"The files do not fit in {shown} ({error.strerror}, with {free} free): make "
                    "room, choose fewer with `include`, or fetch into another folder"
                ) from None
            if error.errno in (errno.EEXIST, errno.ENOTDIR):
                raise InvalidInput(f"{shown} is a file, or lies below one: name a folder") from None
            raise InvalidInput(
                f"{shown} cannot take the files ({error.strerror}): fetch into a folder that "
                "this user can write to"
            ) from None


def _memory_of(manifest: Manifest, files: list[MappedFile]) -> Memory:
    address, owner = ints([file.address for file in files]), np.arange(len(files), dtype=np.int64)
    return Memory(Placement.dense(manifest, address, owner), files)


def _flush(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
