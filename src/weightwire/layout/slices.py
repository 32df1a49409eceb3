"""Slices: the parts of shards that are not whole blocks."""

from typing import NamedTuple

import numpy as np

from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.columns import Bools, Ints, dense_strides, distinct, spread
from weightwire.layout.manifest import Manifest


class Slices(NamedTuple):
    """Each is `length` elements from `start`, in row-major order, of a box inside a shard."""

    row: Ints
    offset: Ints  # From the shard's own corner.
    shape: Ints
    start: Ints
    length: Ints

    @classmethod
    def whole(cls, manifest: Manifest, rows: Ints) -> "Slices":
        shape = manifest.shape[rows]
        return cls(rows, np.zeros_like(shape), shape, np.zeros_like(rows), shape.prod(axis=1))

    @classmethod
    def of_blocks(cls, manifest: Manifest, numbers: Ints) -> "Slices":
        blocks = manifest.blocks
        rows = blocks.row[numbers]
        start, length = (
            c[numbers] // manifest.itemsize[rows] for c in (blocks.start, blocks.length)
        )
        return cls.whole(manifest, rows)._replace(start=start, length=length)

    def take(self, which: slice | Bools | Ints) -> "Slices":
        return Slices(*(column[which] for column in self))

    def nbytes(self, manifest: Manifest) -> Ints:
        nbytes: Ints = self.length * manifest.itemsize[self.row]
        return nbytes

    def span(self, manifest: Manifest) -> tuple[Ints, Ints]:
        """Where each starts and ends among its shard's bytes, in row-major order."""
        itemsize = manifest.itemsize[self.row]
        strides = dense_strides(manifest.shape[self.row], itemsize)
        steps = dense_strides(self.shape, np.ones_like(itemsize))
        first, last = (
            ((self.offset + index[:, None] // steps % self.shape) * strides).sum(axis=1)
            for index in (self.start, self.start + self.length - 1)
        )
        return first, last + itemsize

    def blocks(self, manifest: Manifest) -> tuple[Ints, Ints, Bools]:
        """For each: the first block that it spans, how many, and whether it is just that block."""
        start, end = self.span(manifest)
        first = manifest.blocks.first[self.row] + start // BLOCK_BYTES
        count = (end - 1) // BLOCK_BYTES - start // BLOCK_BYTES + 1
        return first, count, (count == 1) & (self.nbytes(manifest) == manifest.blocks.length[first])

    def blocks_cut_from(self, manifest: Manifest) -> Ints:
        first, count, _ = self.blocks(manifest)
        return distinct(spread(first, count))


Selection = Ints | slice | Slices
"""Part of a manifest: block numbers, a range of them, or slices."""


def count_of(selection: Selection) -> int:
    if isinstance(selection, slice):
        return int(selection.stop - selection.start)
    return len(selection.row if isinstance(selection, Slices) else selection)
