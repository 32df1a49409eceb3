"""Reading a checkpoint's local files straight into a destination.

The files count as one address space, laid end to end, so that the same geometry serves them and
memory. They are read, never mapped: a file that shrinks under a mapping kills the process.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from weightwire.errors import Unavailable
from weightwire.layout.columns import Ints, dense_strides, ints
from weightwire.layout.slices import Selection
from weightwire.memory import syscalls
from weightwire.memory.base import Placement
from weightwire.memory.host import array_at
from weightwire.memory.regions import HOST, Regions, View
from weightwire.storage.listing import Listing
from weightwire.storage.safetensors import Stamp, read_header

_SCRATCH_BYTES = 1 << 20


class Checkpoint:
    def __init__(self, folder: Path, listing: Listing) -> None:
        self._headers = [read_header(folder / file) for file in listing.files]
        self.manifest, kept = listing.catalog([header.entries for header in self._headers])
        self._bases = np.cumsum([0] + [header.stamp.size for header in self._headers])
        address = ints(
            [
                base + header.data_start + entry.start
                for base, header, entries in zip(
                    self._bases.tolist(), self._headers, kept, strict=False
                )
                for entry in entries
            ]
        )
        shape, itemsize = self.manifest.shape, self.manifest.itemsize
        nowhere = np.full_like(address, HOST)
        regions = Regions(
            address, shape, dense_strides(shape, itemsize), itemsize, nowhere, nowhere
        )
        self._placement = Placement(self.manifest, regions)

    def fingerprint(self) -> str:
        """Changes when a file does. Hosts agree on it only where they share the very files."""
        digest = xxhash.xxh3_128(self.manifest.digest)
        for header in self._headers:
            digest.update(repr((header.path.name, *header.stamp)).encode() + header.text)
        return digest.hexdigest()

    def lengths(self, selection: Selection) -> Ints:
        return self._placement.extents(selection).runs[:, 1]

    def read(self, selection: Selection, into: Ints, parts: Iterable[slice]) -> None:
        """Fill the runs `into`, part by part. Raises `Unavailable` if a file changed or failed."""
        regions, rows, starts, runs, _ = self._placement.extents(selection)
        files = np.searchsorted(self._bases, runs[:, 0], side="right") - 1
        positions = runs[:, 0] - self._bases[files]
        direct = regions.contiguous[rows]
        joins = (runs[1:, 0] == runs[:-1].sum(axis=1)) & direct[1:] & direct[:-1]
        breaks = (np.flatnonzero(~joins) + 1).tolist()
        with ExitStack() as stack:
            open_file = fd = -1
            for part in parts:
                inside = breaks[bisect_right(breaks, part.start) : bisect_left(breaks, part.stop)]
                for first, end in pairwise((part.start, *inside, part.stop)):
                    if files[first] != open_file:
                        stack.close()
                        open_file = int(files[first])
                        fd = stack.enter_context(self._unchanged(open_file))
                    if direct[first]:
                        _read_runs(fd, int(positions[first]), into[first:end])
                    else:
                        address, length = into[first].tolist()
                        for view, place in regions.parts(rows[first], int(starts[first]), length):
                            target = array_at(address + place, view.shape, view.word)
                            position = view.address - int(self._bases[open_file])
                            _read_strided(fd, view._replace(address=position), target)

    @contextmanager
    def _unchanged(self, file: int) -> Iterator[int]:
        path, pinned = self._headers[file].path, self._headers[file].stamp
        try:
            with path.open("rb", buffering=0) as opened:
                yield opened.fileno()
                if Stamp.of(opened.fileno()) != pinned:
                    raise EOFError
        except EOFError:
            raise Unavailable(f"{str(path)!r} changed while it was read: load it again") from None
        except OSError as error:
            raise Unavailable(f"{str(path)!r} cannot be read: {error.strerror}") from None


def _read_runs(fd: int, position: int, runs: Ints) -> None:
    left = syscalls.total(runs)
    while True:
        if not (moved := syscalls.read_file(fd, runs, position)):
            raise EOFError
        if not (left := left - moved):
            return
        position, runs = position + moved, syscalls.skip(runs, moved)


def _read_strided(fd: int, view: View, target: np.ndarray) -> None:
    """Read all that a slice spans, in halves while that is large, and cut the slice out."""
    position, shape, word, strides = view
    span = word + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if span <= _SCRATCH_BYTES:
        scratch = np.empty(span, dtype=np.uint8)
        _read_runs(fd, position, ints([(scratch.ctypes.data, span)]))
        target[...] = array_at(scratch.ctypes.data, shape, word, strides)
        return
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    half = shape[axis] // 2
    for start, part in zip((0, half), np.split(target, [half], axis), strict=True):
        _read_strided(fd, View(position + start * strides[axis], part.shape, word, strides), part)
