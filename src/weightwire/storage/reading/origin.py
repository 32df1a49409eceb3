"""A place, pinned as one version: either of its checkpoint's tensors, or of its files."""

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np
import xxhash

from weightwire.errors import InvalidInput, NotFound, Unavailable
from weightwire.layout.columns import ints
from weightwire.memory.lanes import run_lanes
from weightwire.storage.base import File, Place
from weightwire.storage.names import FILES, catalog_of_files, is_bookkeeping
from weightwire.storage.reading.listing import INDEX, SINGLE, Listing, choose_files
from weightwire.storage.reading.safetensors import Header, read_header
from weightwire.storage.reading.stored import Stored
from weightwire.storage.retrier import Retrier

_MAX_INDEX_BYTES = 256 << 20
_HEADER_LANES = 16


class Origin:
    """Pinning it has fetched no tensor, because a peer may have them all."""

    variant = ""

    def __init__(self, place: Place, retrier: Retrier) -> None:
        self.place, self.model, self._retrier = place, place.model, retrier
        self._opening = threading.Lock()
        self._stored: Stored | None = None
        self.version = self._pin()
        """Changes whenever the bytes do. Given as the revision, it pins the same bytes again."""

    def open(self) -> Stored:
        with self._opening:
            self._stored = self._stored or self._open()
            return self._stored

    def require(self, revision: str | None) -> None:
        if not (self.place.commit or revision in (None, self.version)):
            raise NotFound(
                f"{self.model!r} is at revision {self.version!r}, not {revision!r}: it has no "
                "branches, and a new revision whenever its files have changed"
            )

    def _pin(self) -> str:
        if self.place.commit:
            return self.place.commit
        # Only the checkpoint's own files, so that logs beside them make no new version.
        return _fingerprint(map(self._found, filter(None, self._checkpoint_names)))

    def _open(self) -> Stored:
        files, headers = list(map(self._found, self._listing.files)), {}

        def read(file: File) -> None:
            headers[file] = self._header(file)

        run_lanes(files, read, _HEADER_LANES if self.place.remote else 1)
        manifest, kept = self._listing.catalog([headers[file].entries for file in files])
        numbers = np.repeat(np.arange(len(files), dtype=np.int64), ints(list(map(len, kept))))
        data_starts = ints([headers[file].data_start for file in files])
        starts = ints([entry.start for entries in kept for entry in entries])
        return Stored(self.place, files, manifest, numbers, data_starts[numbers] + starts)

    @property
    def _checkpoint_names(self) -> list[str]:
        return [*self._listing.files, self._listing.index_name]

    @cached_property
    def _listing(self) -> Listing:
        place, where = self.place, repr(self.model)
        if place.entry and not place.entry.endswith(".json"):
            return Listing(where, [place.entry], {})
        self._top = place.top()
        if not (place.is_whole or place.entry or INDEX in self._top or SINGLE in self._top):
            raise Unavailable(
                f"The cache has no whole checkpoint of {where}, and the Hub cannot be asked: check "
                "the network and HF_HUB_OFFLINE, or start a peer that has it"
            )
        return choose_files(where, _Contents(place), self._read_index, place.entry or None)

    def _found(self, name: str) -> File:
        named_by_index = name == self.place.entry or (
            self._listing.index_name and name in self._listing.files
        )
        return self._find(name) if named_by_index else self._top[name]

    def _find(self, name: str) -> File:
        if (file := self.place.find(name)) is None:
            raise NotFound(f"There is no file {self._shown(name)}: check the path")
        return file

    def _read_index(self, name: str) -> bytes:
        file = self._top.get(name) or self._find(name)
        if file.size > _MAX_INDEX_BYTES:
            raise InvalidInput(f"{self._shown(name)} is over 256 MiB, so it is no index")
        self.place.require_access(file, self._retrier)
        return self.place.read(file, 0, file.size, self._retrier)

    def _header(self, file: File) -> Header:
        self.place.require_access(file, self._retrier)
        read = partial(self.place.read, file, retrier=self._retrier)
        return read_header(self._shown(file.name), file.size, read)

    def _shown(self, name: str) -> str:
        return repr(f"{self.model.removesuffix(self.place.entry).rstrip('/')}/{name}")


class FilesOrigin(Origin):
    variant = FILES

    @cached_property
    def files(self) -> Mapping[str, File]:
        """A URI that names an index stands for the files that it lists too."""
        if entry := self.place.entry:
            names = self._checkpoint_names if ".safetensors.index." in entry else [entry]
            return {name: self._find(name) for name in names}
        found = {n: file for n, file in self.place.everything().items() if not is_bookkeeping(n)}
        if not found:
            raise NotFound(f"{self.model!r} has no files: check the path")
        return found

    @property
    def is_listed(self) -> bool:
        """Whether `files` are known. If not, only a peer can supply them."""
        try:
            return bool(self.files)
        except Unavailable:
            return False

    def require(self, revision: str | None) -> None:
        """The version of the checkpoint among them will do, for that is what `resolve` gives."""
        try:
            super().require(revision)
        except NotFound as error:
            try:
                Origin(self.place, self._retrier).require(revision)
            except (NotFound, InvalidInput):
                raise error from None

    def _pin(self) -> str:
        commit = self.place.commit
        if commit and self.place.is_whole:
            return commit
        # What one cache has must never pass for all of its commit.
        return f"{commit}-" * bool(commit) + _fingerprint(self.files.values())

    def _open(self) -> Stored:
        files = sorted(self.files.values())
        catalog = catalog_of_files((file.name, file.size) for file in files)
        numbers = np.arange(len(files), dtype=np.int64)
        return Stored(self.place, files, catalog, numbers, np.zeros_like(numbers))


def _fingerprint(files: Iterable[File]) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(sorted(map(tuple, set(files)))).encode())


class _Contents(Collection[str]):
    """Lists a place's top level, yet also finds the deeper files that an index may name."""

    def __init__(self, place: Place) -> None:
        self._place, self._top = place, place.top()

    def __contains__(self, name: object) -> bool:
        if "/" in str(name):
            return self._place.find(str(name)) is not None
        return name in self._top

    def __iter__(self) -> Iterator[str]:
        return iter(self._top)

    def __len__(self) -> int:
        return len(self._top)
