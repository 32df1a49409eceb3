"""A folder as a vault, on a local disk or one that hosts share.

A file is written as a *draft* beside its place, under a name that starts with a dot, and gets its
own name once it is on the disk. No file is ever changed in place.
"""

import errno
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from weightwire.errors import InvalidInput, Unavailable, WeightwireError
from weightwire.storage.base import File, Stream
from weightwire.storage.disk import local
from weightwire.storage.retrier import Retrier
from weightwire.storage.vaults.base import Entry, Vault
from weightwire.storage.vaults.checks import bounded, require_name, too_large

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)  # The last is NFS's, for what was deleted.
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK)
_RACES = 100  # Each is lost to another's `delete`, within a few system calls.
_WAYS_OUT = {
    code: way
    for codes, way in (
        ((errno.ENOSPC, errno.EDQUOT), "free some space, or use another disk"),
        ((errno.EFBIG,), "raise the limit on a file's size, or use another disk"),
        ((errno.EROFS,), "mount it for writing, or use another folder"),
        ((errno.EACCES, errno.EPERM), "give this user the permission, or use another folder"),
        ((errno.ENOTDIR, errno.EEXIST), "a file is in the way of a folder, so move it"),
        ((errno.EISDIR,), "a folder is in the way of the file, so move it"),
        ((errno.ENAMETOOLONG, errno.ELOOP), "correct the path"),
    )
    for code in codes
}


class FolderVault(Vault):
    """Its root may be a link. One below it is refused, as it may lead out or name a file twice."""

    remote = False

    def __init__(self, path: Path) -> None:
        with _explained("find", path):
            self.uri = os.path.realpath(path)
        self._root = Path(self.uri)

    def list(self, folder: str, retrier: Retrier) -> list[Entry]:
        entries, waiting = [], [folder.removesuffix("/")]
        while waiting:
            retrier.pause(0)
            for item in self._scan(above := waiting.pop()):
                name = f"{above}/{item.name}" if above else item.name
                with _explained("read", item.path), _unless_absent():
                    if item.is_dir():
                        waiting.append(name)
                    elif stat.S_ISREG((status := item.stat()).st_mode):
                        entries.append(Entry(_file(name, status), status.st_mtime))
        return sorted(entries)

    def folders(self, retrier: Retrier) -> tuple[str, ...]:
        with _explained("read", self._root):
            return tuple(sorted(item.name for item in self._scan("") if item.is_dir()))

    def get(self, name: str, max_bytes: int, retrier: Retrier) -> bytes | None:
        # Not `local.opened`, for which a file has changed when it only gains or loses a name.
        path = self._path(name, "read")
        with _explained("read", path):
            for _ in range(2):  # Over NFS, a file that is replaced goes stale under its reader.
                with _unless_absent():
                    return _whole(path, max_bytes)
        return None

    def find(self, name: str, retrier: Retrier) -> File | None:
        path = self._path(name, "read")
        with _explained("read", path), _unless_absent():
            if stat.S_ISREG((status := path.stat()).st_mode):
                return _file(name, status)
        return None

    def reading(
        self, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        return local.reading(self._path(file.name, "read"), file.tag, start, end, retrier)

    def put(
        self, name: str, chunks: Iterable[bytes | memoryview], most: int, retrier: Retrier
    ) -> None:
        path = self._path(name, "write")
        pieces = bounded(chunks, most, repr(str(path)), retrier)
        with self._draft(path, pieces) as draft, _explained("write", path):
            draft.replace(path)
        self._sync(path.parent)

    def create(self, name: str, data: bytes, retrier: Retrier) -> bool:
        path = self._path(name, "write")
        pieces = bounded([data], len(data), repr(str(path)), retrier)
        with self._draft(path, pieces) as draft, _explained("write", path):
            has_them = _claim(draft, path, data)
        self._sync(path.parent)  # Even for another's file, since the caller will build on it.
        return has_them

    def delete(self, names: Iterable[str], retrier: Retrier) -> None:
        paths = [self._path(name, "delete") for name in names]
        for path in paths:
            retrier.pause(0)
            with _explained("delete", path), _unless_absent(), suppress(IsADirectoryError):
                path.unlink()
        for folder in {path.parent for path in paths}:
            self._sync(self._remove_empty(folder))

    def _path(self, name: str, verb: str) -> Path:
        """Where it is, once no link is found on the way."""
        parts, path = require_name(name, self.uri).split("/"), self._root
        with _explained(verb, self._root / name):
            with suppress(FileNotFoundError):
                _refresh(path)
            with _unless_absent():
                for part in parts:
                    if stat.S_ISLNK(mode := (path := path / part).lstat().st_mode):
                        raise _link(path)
                    if stat.S_ISDIR(mode):
                        _refresh(path)
        return self._root / name

    def _scan(self, folder: str) -> Iterator[os.DirEntry[str]]:
        path = self._path(folder, "read") if folder else self._root
        with (
            _explained("read", path),
            _unless_absent() if folder else suppress(FileNotFoundError),
            os.scandir(path) as items,
        ):
            for item in items:
                if item.is_symlink():
                    raise _link(item.path)
                if folder or item.name != "lost+found":  # A disk's own, which only root may read.
                    yield item

    @contextmanager
    def _draft(self, path: Path, pieces: Iterable[memoryview]) -> Iterator[Path]:
        """Yields it once it is on the disk. An `OSError` of `pieces` is not ours to explain."""
        draft = path.with_name(f".{path.name[:48]}.{secrets.token_hex(8)}.tmp")
        try:
            with _explained("write", path):
                fd = self._open_new(draft)
            try:
                for piece in pieces:
                    with _explained("write", path):
                        while piece:
                            piece = piece[os.write(fd, piece) :]
                with _explained("write", path):
                    os.fsync(fd)
            finally:
                with suppress(OSError):  # `fsync` has reported whatever this could.
                    os.close(fd)
            yield draft
        finally:
            with suppress(OSError):
                draft.unlink()
            self._remove_empty(path.parent)

    def _open_new(self, path: Path) -> int:
        """Until it holds a file, its folder may be removed by anybody's `delete`."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        for _ in range(_RACES):
            try:
                try:
                    return os.open(path, flags, 0o666)
                except FileNotFoundError:
                    self._make_root()
                    path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                # `mkdir` says that a folder exists if it is removed just after it was found.
                if error.errno not in (errno.ENOENT, errno.ESTALE, errno.EEXIST):
                    raise
        return os.open(path, flags, 0o666)

    def _make_root(self) -> None:
        missing = [folder for folder in (self._root, *self._root.parents) if not folder.exists()]
        for folder in reversed(missing):
            folder.mkdir(exist_ok=True)
            with suppress(PermissionError):  # What is above the root need not be readable.
                _sync_folder(folder.parent)

    def _remove_empty(self, folder: Path) -> Path:
        """Gives the nearest that is left. The root stays, with its owner and its mode."""
        with suppress(OSError):
            while folder != self._root:
                with suppress(FileNotFoundError):
                    folder.rmdir()
                folder = folder.parent
        return folder

    def _sync(self, folder: Path) -> None:
        """Up to the root, for whoever made a folder on the way may not have synced it yet."""
        for each in (folder, *folder.parents):
            with _explained("write", each), _unless_absent():
                _sync_folder(each)
            if each == self._root:
                break


def _claim(draft: Path, path: Path, data: bytes) -> bool:
    """Only a hard link both refuses to replace and shows a whole file, among hosts too."""
    for _ in range(_RACES):
        try:
            os.link(draft, path)
        except FileExistsError:
            if path.is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR)) from None
            # It may be ours: NFS repeats a request whose reply was lost.
            with _unless_absent():
                return path.lstat().st_size == len(data) and _whole(path, len(data)) == data
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            raise InvalidInput(
                f"Cannot write {str(path)!r}, as its file system has no hard links, and without "
                "them two writers could both win: use a local disk or NFS, or name a mounted "
                "bucket by its s3://, gs:// or az:// address"
            ) from None
        else:
            return True
    raise Unavailable(f"Cannot write {str(path)!r}, as it exists but cannot be opened: try again")


def _whole(path: Path, max_bytes: int) -> bytes | None:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Or opening a pipe would block.
    try:
        if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
            return None
        if status.st_size > max_bytes:
            raise too_large(repr(str(path)), max_bytes)
        with open(fd, "rb", closefd=False) as file:
            return file.read(status.st_size)
    finally:
        os.close(fd)


def _file(name: str, status: os.stat_result) -> File:
    return File(name, status.st_size, local.stamp_of(status))


def _refresh(folder: Path) -> None:
    """NFS remembers that a name is absent for up to a minute, unless its folder is opened."""
    os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some file systems have no way.
            raise
    finally:
        os.close(fd)


def _link(path: Path | str) -> WeightwireError:
    return InvalidInput(
        f"{str(path)!r} is a symbolic link, which may lead out of its folder: remove it, or put "
        "what it names there"
    )


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


@contextmanager
def _explained(verb: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        failure = f"Cannot {verb} {str(path)!r} ({error.strerror})"
        if way := _WAYS_OUT.get(error.errno or 0):
            raise InvalidInput(f"{failure}: {way}") from None
        raise Unavailable(
            f"{failure}: check the disk, and that nothing else removes files there"
        ) from None
