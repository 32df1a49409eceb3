"""A checkpoint in a folder, or in one file."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from weightwire.errors import InvalidInput, NotFound
from weightwire.layout.manifest import Manifest
from weightwire.storage.checkpoint import Checkpoint
from weightwire.storage.listing import INDEX, Listing, choose_files


class FolderOrigin:
    def __init__(self, path: Path, revision: str | None) -> None:
        if path.name == INDEX:
            path = path.parent
        if os.path.isdir(path):
            path = path.resolve()
            self._checkpoint = open_folder(path)
        else:
            # The file itself is not resolved: in a Hub cache it links to a blob with no name.
            path = Path(os.path.realpath(path.parent), path.name)
            if path.suffix == ".json":
                self._checkpoint = open_folder(path.parent, index=path.name)
            else:
                self._checkpoint = Checkpoint(
                    path.parent, Listing(repr(str(path)), [path.name], {})
                )
        self.model = str(path)
        self.version = self._checkpoint.fingerprint()
        if revision not in (None, self.version):
            raise NotFound(
                f"{self.model!r} is at revision {self.version!r}, not {revision!r}: "
                "a folder has no branches, and a new revision whenever its files have changed"
            )

    def catalog(self) -> Manifest:
        return self._checkpoint.manifest

    def open(self) -> Checkpoint:
        return self._checkpoint


def open_folder(folder: Path, index: str | None = None) -> Checkpoint:
    try:
        listing = choose_files(
            repr(str(folder)), _Contents(folder), lambda name: (folder / name).read_bytes(), index
        )
    except OSError as error:
        raise InvalidInput(f"{error.filename!r} cannot be read: {error.strerror}") from None
    return Checkpoint(folder, listing)


class _Contents(Collection[str]):
    """Lists a folder's top level, yet also finds the deeper files that an index may name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._top = os.listdir(folder)

    def __contains__(self, name: object) -> bool:
        return os.path.lexists(self._folder / str(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._top)

    def __len__(self) -> int:
        return len(self._top)
