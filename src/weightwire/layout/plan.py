"""A plan: the reads that fill wanted shards from one source, cut into pieces.

A shard that the source holds as the very same box moves as whole blocks, which the source has
already digested. Any other shard moves as slices of the source's shards, none larger than a block.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from weightwire.layout.blocks import BLOCK_BYTES, batches
from weightwire.layout.boxes import cover, split
from weightwire.layout.catalog import Needs, catalog_rows, misfits
from weightwire.layout.columns import Bools, Ints, dense_strides, ints, sizes, spread, with_width
from weightwire.layout.manifest import Manifest


class Slices(NamedTuple):
    """Boxes inside rows of a manifest, with offsets counted from each row's own corner."""

    row: Ints
    offset: Ints
    shape: Ints

    def take(self, which: slice | Bools) -> "Slices":
        return Slices(self.row[which], self.offset[which], self.shape[which])

    def lengths(self, manifest: Manifest) -> Ints:
        return sizes(self.shape, manifest.itemsize[self.row])

    def blocks_cut_from(self, manifest: Manifest) -> Ints:
        strides = dense_strides(manifest.shape[self.row], manifest.itemsize[self.row])
        first = (self.offset * strides).sum(axis=1) // BLOCK_BYTES
        last = ((self.offset + self.shape - 1) * strides).sum(axis=1) // BLOCK_BYTES
        return np.unique(spread(manifest.blocks.first[self.row] + first, last - first + 1))


Selection = Ints | slice | Slices
"""Part of a manifest: block numbers, a range of them, or slices."""


class Piece(NamedTuple):
    """What one request moves. Both sides list the same bytes in the same order."""

    held: Selection
    wanted: Selection
    nbytes: int


@dataclass(frozen=True, eq=False)
class Plan:
    wanted: Manifest
    covered: Bools  # The wanted blocks that this source can fill.
    held_blocks: Ints  # In the source's order, so that all its readers read in one order.
    wanted_blocks: Ints
    held_slices: Slices
    wanted_slices: Slices

    def pieces(self, missing: Bools, max_bytes: int) -> list[Piece]:
        """The pieces that fill those of the `missing` wanted blocks that this source has."""
        keep = missing[self.wanted_blocks]
        held, wanted = self.held_blocks[keep], self.wanted_blocks[keep]
        lengths = self.wanted.blocks.length[wanted]
        pieces = [
            Piece(_compact(held[batch]), _compact(wanted[batch]), int(lengths[batch].sum()))
            for batch in batches(lengths, max_bytes)
        ]
        if len(self.wanted_slices.row):
            keep = np.isin(self.wanted_slices.row, self.wanted.blocks.row[missing])
            theirs, ours = self.held_slices.take(keep), self.wanted_slices.take(keep)
            lengths = ours.lengths(self.wanted)
            pieces += [
                Piece(theirs.take(batch), ours.take(batch), int(lengths[batch].sum()))
                for batch in batches(lengths, max_bytes)
            ]
        return pieces


@lru_cache(maxsize=8)
def plan_for(needs: Needs, held: Manifest) -> Plan:
    wanted, catalog = needs.wanted, needs.catalog
    theirs = catalog_rows(held, catalog).copy()
    theirs[misfits(held, catalog)] = -1
    offered = np.flatnonzero(theirs >= 0)
    offered = offered[np.argsort(catalog.tie[theirs[offered]], kind="stable")]
    tensors, offered = catalog.tie[theirs[offered]], held.tie[offered]
    low = np.searchsorted(tensors, needs.tensors, side="left")
    high = np.searchsorted(tensors, needs.tensors, side="right")
    rows, low, high = needs.reads[low < high], low[low < high], high[low < high]

    # Nearly every shard equals the first that the source offers of its tensor.
    match = offered[low]
    same = (with_width(held.offset, wanted.width, 0)[match] == wanted.offset[rows]).all(axis=1)
    same &= (with_width(held.shape, wanted.width, 1)[match] == wanted.shape[rows]).all(axis=1)
    cuts = []
    for place in np.flatnonzero(~same).tolist():
        row, candidates = int(rows[place]), offered[low[place] : high[place]].tolist()
        box, boxes = wanted.box(row), [held.box(candidate) for candidate in candidates]
        if box in boxes:
            match[place], same[place] = candidates[boxes.index(box)], True
            continue
        for candidate, part in cover(box, boxes) or ():
            for cut in split(part, BLOCK_BYTES // int(wanted.itemsize[row])):
                cuts.append((candidates[candidate], row, cut))

    order = np.argsort(match[same], kind="stable")
    wanted_blocks = wanted.blocks.of(rows[same][order])
    held_slices = _slices(held, [(row, *cut) for row, _, cut in cuts])
    wanted_slices = _slices(wanted, [(row, *cut) for _, row, cut in cuts])
    covered = np.zeros(len(wanted.blocks), dtype=bool)
    covered[wanted_blocks] = True
    covered[wanted.blocks.of(np.unique(wanted_slices.row))] = True
    held_blocks = held.blocks.of(match[same][order])
    return Plan(wanted, covered, held_blocks, wanted_blocks, held_slices, wanted_slices)


def _slices(manifest: Manifest, cuts: list[tuple[int, tuple[int, ...], tuple[int, ...]]]) -> Slices:
    rows = ints([row for row, _, _ in cuts])
    offsets = np.zeros((len(cuts), manifest.width), dtype=np.int64)
    shapes = np.ones_like(offsets)
    for place, (_, offset, shape) in enumerate(cuts):
        offsets[place, : len(offset)], shapes[place, : len(shape)] = offset, shape
    return Slices(rows, offsets - manifest.offset[rows], shapes)


def _compact(blocks: Ints) -> Ints | slice:
    """A range where possible: indexing with one copies nothing and keeps the GIL."""
    if (np.diff(blocks) == 1).all():
        return slice(int(blocks[0]), int(blocks[-1]) + 1)
    return blocks
