"""Shards that lie in files, and reading them straight into a destination.

The files count as one address space, laid end to end, so that the same geometry serves them and
memory. Neighbours in a file are read with one request. A *sparse* slice, which would take a request
for every row, is cut from a *cell*: a whole range, which is read once and kept for a while.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from weightwire.layout.columns import Bools, Ints, ints, spread
from weightwire.layout.manifest import Manifest
from weightwire.layout.slices import Selection, Slices
from weightwire.memory.base import Extents, Placement
from weightwire.memory.digests import Digests, digest_runs
from weightwire.memory.host import array_at
from weightwire.memory.spans import cut_out, fits_scratch
from weightwire.storage.base import File, Place, Stream
from weightwire.storage.reading.cells import MAX_CELL_BYTES, Cells
from weightwire.storage.retrier import Retrier

_SMALL_BYTES = 256 << 10  # Tensors below this share cells, and any slice of one is sparse.
_LOT_BYTES = 8 * MAX_CELL_BYTES


class Stored:
    def __init__(
        self, place: Place, files: Sequence[File], manifest: Manifest, file: Ints, offset: Ints
    ) -> None:
        """Each row lies in one of the files, at an offset. The rows are in that order."""
        self.place, self.files, self.manifest = place, files, manifest
        self.file, self.offset = file, offset
        self.remote = any(map(place.is_remote, files))
        self._bases = np.cumsum([0, *(each.size for each in files)])
        self.placement = Placement.dense(manifest, self._bases[file] + offset, file)
        self._edges: dict[int, list[int]] = {}

    def read(
        self,
        selection: Selection,
        into: Ints,
        parts: Iterable[slice],
        retrier: Retrier,
        cells: Cells | None = None,
        *,
        keep_all: bool = False,
    ) -> None:
        """Fill the runs `into`, part by part. With `keep_all`, every byte passes through cells."""
        regions, rows, starts, runs, shards = extents = self.placement.extents(selection)
        cut = partial(cut_out, self._in_scratch, fits_scratch)
        direct = regions.contiguous[rows]
        if self.remote:
            assert cells is not None
            fits = partial(self._fits_one_cell, cells.cell_bytes)
            cut = partial(cut_out, partial(self._in_cell, retrier, cells), fits)
            direct = ~(self.sparse(extents) | keep_all)
        files, positions = self.file[shards], self.positions(extents)
        joins = (runs[1:, 0] == runs[:-1].sum(axis=1)) & direct[1:] & direct[:-1]
        breaks = [0, *(np.flatnonzero(~joins | (files[1:] != files[:-1])) + 1).tolist(), len(runs)]
        with ExitStack() as request:
            stream: Stream
            for part in parts:
                inside = breaks[bisect_right(breaks, part.start) : bisect_left(breaks, part.stop)]
                for first, end in pairwise((part.start, *inside, part.stop)):
                    if breaks[(at := bisect_right(breaks, first)) - 1] == first:
                        request.close()
                        if not direct[first]:
                            address, length = into[first].tolist()
                            views = regions.parts(rows[first], int(starts[first]), length)
                            for view, place in views:
                                cut(view, array_at(address + place, view.shape, view.word))
                            continue
                        last, file = breaks[at] - 1, self.files[files[first]]
                        span = int(positions[first]), int(positions[last] + runs[last, 1])
                        stream = request.enter_context(self.place.reading(file, *span, retrier))
                    stream(into[first:end])

    def digests(
        self, selection: Selection, kind: str, retrier: Retrier, cells: Cells | None = None
    ) -> Digests:
        lengths = self.placement.extents(selection).runs[:, 1]
        scratch = np.empty(lengths.sum(), dtype=np.uint8)
        runs = np.column_stack((scratch.ctypes.data + np.cumsum(lengths) - lengths, lengths))
        self.read(selection, runs, [slice(0, len(runs))], retrier, cells)
        return digest_runs(kind, runs)

    def positions(self, extents: Extents) -> Ints:
        """Where each contiguous one starts in its file."""
        positions: Ints = extents.runs[:, 0] - self._bases[self.file[extents.shard]]
        return positions

    def span(self, selection: Selection) -> tuple[int, int]:
        """The positions between which it lies."""
        blocks, address = self.manifest.blocks, self.placement.regions.address
        if isinstance(selection, Slices):
            rows, (start, end) = selection.row, selection.span(self.manifest)
        else:
            rows, start = blocks.row[selection], blocks.start[selection]
            end = start + blocks.length[selection]
        return int((address[rows] + start).min()), int((address[rows] + end).max())

    def sparse(self, extents: Extents) -> Bools:
        whole, regions = self.manifest.own_bytes[extents.shard], extents.regions
        is_part = regions.nbytes[extents.row] < whole
        sparse: Bools = ~regions.contiguous[extents.row] | (is_part & (whole < _SMALL_BYTES))
        return sparse

    def lot_at(self, positions: Ints) -> Ints:
        """Lots are runs of cells, whatever their size. Hardly any slice straddles two."""
        return self._lots.searchsorted(positions, side="right")

    @cached_property
    def _lots(self) -> Ints:
        return self._cut_up(_LOT_BYTES, MAX_CELL_BYTES)

    def _cut_up(self, large_step: int, small_step: int) -> Ints:
        """Where ranges start. A large tensor has its own, so that they are of use to all of it."""
        rows = np.flatnonzero(self.manifest.own_bytes)
        start, nbytes = self.placement.regions.address[rows], self.manifest.own_bytes[rows]
        large, opens = nbytes >= _SMALL_BYTES, np.ones(len(rows), dtype=bool)
        opens[1:] = large[1:] | large[:-1] | (np.diff(self.file[rows]) != 0)
        opens[1:] |= np.diff(start // small_step) != 0
        count = np.where(large, -(-nbytes // large_step), opens)
        edges: Ints = np.repeat(start, count) + spread(np.zeros_like(count), count) * large_step
        return edges

    def _fetch(self, retrier: Retrier, start: int, end: int, address: int) -> None:
        file = int(self._bases.searchsorted(start, side="right")) - 1
        base = int(self._bases[file])
        with self.place.reading(self.files[file], start - base, end - base, retrier) as stream:
            stream(ints([(address, end - start)]))

    @contextmanager
    def _in_scratch(self, start: int, end: int) -> Iterator[int]:
        """From a local file, and through the page cache, where the other ranks then find it."""
        scratch = np.empty(end - start, dtype=np.uint8)
        self._fetch(Retrier(0, 0), start, end, scratch.ctypes.data)
        yield scratch.ctypes.data

    @contextmanager
    def _in_cell(self, retrier: Retrier, cells: Cells, start: int, end: int) -> Iterator[int]:
        low, high = self._cell_at(cells.cell_bytes, start)
        load = partial(self._fetch, retrier, low, high)
        with cells.holding(self, low, high, load, retrier) as cell:
            yield cell + start - low

    def _fits_one_cell(self, size: int, start: int, end: int) -> bool:
        return end <= self._cell_at(size, start)[1]

    def _cell_at(self, size: int, position: int) -> tuple[int, int]:
        """No element straddles two, for each starts a whole number of them into its tensor."""
        if (edges := self._edges.get(size)) is None:
            edges = self._edges[size] = np.union1d(self._cut_up(size, size), self._bases).tolist()
        after = bisect_right(edges, position)
        return edges[after - 1], edges[after]
