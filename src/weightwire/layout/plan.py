"""A plan: the reads that fill wanted shards from one source, cut into pieces.

A shard that the source holds as the very same box moves as whole blocks, which the source has
already digested. Any other shard moves as slices of the source's shards, none larger than a block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from weightwire.layout.blocks import BLOCK_BYTES, batches
from weightwire.layout.boxes import Box, cover, intersect, split, stretch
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
    held: Manifest
    covered: Bools  # The wanted blocks that this source can fill.
    twin: Ints  # For each wanted block, the held block with the very same bytes, or -1.
    tiles: dict[int, list[tuple[int, Box]]]  # For other wanted rows: (held row, box) that fill it.

    def pieces(self, blocks: Ints, max_bytes: int) -> list[Piece]:
        """The pieces that fill exactly these wanted blocks, which must be covered."""
        held, sliced = self.twin[blocks], blocks[:0]
        if self.tiles:
            sliced, blocks, held = blocks[held < 0], blocks[held >= 0], held[held >= 0]
        lengths = self.wanted.blocks.length[blocks]
        pieces = [
            Piece(_compact(held[batch]), _compact(blocks[batch]), int(lengths[batch].sum()))
            for batch in batches(lengths, max_bytes)
        ]
        if len(sliced):
            cuts = list(self._cuts(sliced))
            theirs = _slices(self.held, [(row, *cut) for row, _, cut in cuts])
            ours = _slices(self.wanted, [(row, *cut) for _, row, cut in cuts])
            lengths = ours.lengths(self.wanted)
            pieces += [
                Piece(theirs.take(batch), ours.take(batch), int(lengths[batch].sum()))
                for batch in batches(lengths, max_bytes)
            ]
        return pieces

    def _cuts(self, blocks: Ints) -> Iterator[tuple[int, int, Box]]:
        """(held row, wanted row, box) for each slice."""
        table = self.wanted.blocks
        breaks = np.flatnonzero((np.diff(blocks) != 1) | (np.diff(table.row[blocks]) != 0))
        firsts, lasts = blocks[np.r_[0, breaks + 1]], blocks[np.r_[breaks, -1]]
        ends = table.start[lasts] + table.length[lasts]
        for row, start, end in np.column_stack(
            (table.row[firsts], table.start[firsts], ends)
        ).tolist():
            box, itemsize = self.wanted.box(row), int(self.wanted.itemsize[row])
            for inner in stretch(box.shape, start // itemsize, end // itemsize):
                part = Box(tuple(map(sum, zip(box.offset, inner.offset, strict=True))), inner.shape)
                for held_row, tile in self.tiles[row]:
                    if (common := intersect(part, tile)) is not None:
                        for cut in split(common, BLOCK_BYTES // itemsize):
                            yield held_row, row, cut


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
    tiles = {}
    for place in np.flatnonzero(~same).tolist():
        row, candidates = int(rows[place]), offered[low[place] : high[place]].tolist()
        box, boxes = wanted.box(row), [held.box(candidate) for candidate in candidates]
        if box in boxes:
            match[place], same[place] = candidates[boxes.index(box)], True
        elif parts := cover(box, boxes):
            tiles[row] = [(candidates[candidate], part) for candidate, part in parts]

    twin = np.full(len(wanted.blocks), -1, dtype=np.int64)
    twin[wanted.blocks.of(rows[same])] = held.blocks.of(match[same])
    covered = twin >= 0
    covered[wanted.blocks.of(ints(list(tiles)))] = True
    return Plan(wanted, held, covered, twin, tiles)


def _slices(manifest: Manifest, cuts: list[tuple[int, tuple[int, ...], tuple[int, ...]]]) -> Slices:
    rows = ints([row for row, _, _ in cuts])
    offsets = np.zeros((len(cuts), manifest.width), dtype=np.int64)
    shapes = np.ones_like(offsets)
    for place, (_, offset, shape) in enumerate(cuts):
        offsets[place, : len(offset)], shapes[place, : len(shape)] = offset, shape
    return Slices(rows, offsets - manifest.offset[rows], shapes)


def _compact(blocks: Ints) -> Ints | slice:
    """A range where possible: indexing with one copies nothing and keeps the GIL."""
    if len(blocks) == 1 or (blocks[1:] - blocks[:-1] == 1).all():
        return slice(int(blocks[0]), int(blocks[-1]) + 1)
    return blocks
