"""A local folder, or one file in it, as a place."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from weightwire.errors import InvalidInput, NotFound, WeightwireError
from weightwire.storage.base import File, Place, Stream
from weightwire.storage.disk import local
from weightwire.storage.hub.cache import is_blob_of
from weightwire.storage.names import Choice, is_bookkeeping
from weightwire.storage.reading.listing import INDEX
from weightwire.storage.retrier import Retrier


class FolderPlace(Place):
    """Follows no link out of the folder, unless the user named it or it lies in plain sight."""

    remote = False

    def __init__(self, path: Path) -> None:
        if path.name == INDEX and os.path.lexists(path):
            path = path.parent
        if os.path.isdir(path):
            self.folder = path.resolve()
        else:  # The file itself is not resolved: in a Hub cache it links to a blob with no name.
            self.folder, self.entry = Path(os.path.realpath(path.parent)), path.name
        self.model = str(self.folder / self.entry)
        self._seen: dict[str, File] = {}
        self._left_out: dict[str, WeightwireError] = {}

    def everything(self) -> Mapping[str, File]:
        return self._everything

    def top(self) -> Mapping[str, File]:
        return self._top

    def find(self, name: str) -> File | None:
        if not os.path.lexists(self.folder / name):
            return None
        if name != self.entry:
            self._require_inside(name)
        return self._file(name)

    def reading(
        self, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        return local.reading(self.folder / file.name, file.tag, start, end, retrier)

    def opened(self, file: File) -> AbstractContextManager[int]:
        return local.opened(self.folder / file.name, file.tag)

    def require_access(self, file: File, retrier: Retrier) -> None:
        if not file.tag:
            path = str(self.folder / file.name)
            raise NotFound(f"{path!r} is not a file, or links to none: download it again")

    def require_usable(self, wanted: Sequence[File], choice: Choice) -> None:
        for name, error in self._left_out.items():
            is_folder = os.path.isdir(self.folder / name)
            if choice.may_take_from(name) if is_folder else choice.takes(name):
                raise type(error)(f"{error}; or leave it out with `exclude`")

    @cached_property
    def _top(self) -> dict[str, File]:
        return {e.name: self._file(e.name) for e in self._scan("") if not os.path.isdir(e)}

    @cached_property
    def _everything(self) -> dict[str, File]:
        return {file.name: file for file in self._walk("", (str(self.folder),))}

    def _walk(self, prefix: str, above: tuple[str, ...]) -> Iterator[File]:
        for entry in self._scan(prefix):
            if is_bookkeeping(name := prefix + entry.name):
                continue
            try:
                if entry.is_symlink():
                    self._require_inside(name)
                    if not os.path.isdir(entry):
                        self.require_access(self._file(name), Retrier(0, 0))
                if os.path.isdir(entry):
                    if (real := os.path.realpath(entry)) not in above:
                        yield from self._walk(f"{name}/", (*above, real))
                elif (file := self._file(name)).tag:  # Sockets and pipes are no part of a model.
                    yield file
            except (InvalidInput, NotFound) as error:  # It matters only if it is wanted.
                self._left_out[name] = error

    def _scan(self, prefix: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(self.folder / prefix))
        except OSError as error:
            raise InvalidInput(f"{error.filename!r} cannot be read: {error.strerror}") from None

    def _file(self, name: str) -> File:
        """What is no regular file has no tag."""
        if name not in self._seen:
            try:
                status = (self.folder / name).stat()
            except OSError:
                status = None
            is_file = status is not None and stat.S_ISREG(status.st_mode)
            found = (status.st_size, local.stamp_of(status)) if status and is_file else (0, "")
            self._seen[name] = File(name, *found)
        return self._seen[name]

    def _require_inside(self, name: str) -> None:
        real = Path(os.path.realpath(self.folder / name))
        if not (real.is_relative_to(self.folder) or is_blob_of(self.folder, real)):
            raise InvalidInput(
                f"{name!r} in {str(self.folder)!r} leads out of that folder through a link: put "
                "a copy or a hard link there, or name the folder that has the file"
            )
