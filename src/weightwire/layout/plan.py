"""A plan: wanted boxes cut into parcels, and which parcels each source can supply.

The boxes are cut into tiles, so that none straddles a shard of the sources. A *parcel* is a stretch
of one tile, no larger than a block. Where it can be, it is exactly one of a source's blocks, which
that source has already digested and need not pack. Any other parcel moves as a slice.
"""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from weightwire.layout.blocks import BATCH_BLOCKS, BLOCK_BYTES, batches
from weightwire.layout.catalog import Needs, catalog_rows, misshapen
from weightwire.layout.columns import Bools, Ints, dense_strides, distinct, spread, with_width
from weightwire.layout.manifest import Manifest
from weightwire.layout.slices import Selection, Slices
from weightwire.layout.tiling import Boxes, Tiling, slabs, stretches, tile
from weightwire.layout.weak_cache import remembered

_MIN_SLAB_BYTES = 16 << 10  # For less, a parcel of its own would cost more than it saves.


class Overlaps(NamedTuple):
    parts: Boxes  # `row` is the box that each is part of.
    held_row: Ints


class Supply(NamedTuple):
    """The parcels that one source has, in order."""

    parcels: Ints
    block: Ints  # Its block that is the very same bytes, or -1.
    slices: Slices
    nbytes: Ints
    dtype: Ints | None  # `None` if none must be cast.
    is_verbatim: bool  # All are its blocks, and none must be cast.


class Piece(NamedTuple):
    """What one request moves. `held` has the same elements as those of `Plan.wanted`, in order."""

    parcels: Ints
    held: Selection
    dtype: Ints | None  # What each parcel arrives as, if any must be cast.


def overlaps(needs: Needs, boxes: Boxes, held: Manifest) -> Overlaps:
    """What a source has of some wanted boxes, which are in the order of their tensors."""
    catalog, wanted = needs.catalog, needs.wanted
    theirs = catalog_rows(held, catalog)
    fits = theirs >= 0
    fits[misshapen(held, catalog)] = False
    rows, tensors = held.tie[fits], catalog.tie[theirs[fits]]
    own = needs.box_tensors if boxes is needs.boxes else needs.tensor_of[boxes.row]
    first = own.searchsorted(tensors)
    count = own.searchsorted(tensors, side="right") - first
    box, row = spread(first, count), np.repeat(rows, count)
    corner = with_width(held.offset[row], wanted.width, 0)
    low = np.maximum(boxes.low[box], corner)
    high = np.minimum(boxes.high[box], corner + with_width(held.shape[row], wanted.width, 1))
    # A source that cast its copy has the right bytes only for those who want that same cast.
    dtype = held.dtype[row]
    usable = (dtype == catalog.dtype[own[box]]) | (dtype == wanted.dtype[boxes.row[box]])
    kept = np.flatnonzero(usable & (low < high).all(axis=1))
    if not held.leads.all():  # Each name of a tied group has found the same memory.
        kept = kept[np.unique(box[kept] * len(held) + row[kept], return_index=True)[1]]
    return Overlaps(Boxes(box, low, high).take(kept), row[kept])


@remembered
def overlaps_of(needs: Needs, held: Manifest) -> Overlaps:
    """With all that is needed."""
    return overlaps(needs, needs.boxes, held)


@remembered
def rows_reached(needs: Needs, held: Manifest) -> Ints:
    """The wanted rows that a source has part of."""
    return needs.boxes.row[distinct(overlaps_of(needs, held).parts.row)]


def plan_for(needs: Needs, sources: Collection[Manifest], boxes: Boxes | None = None) -> "Plan":
    """For all that is needed, which is cached, or only for some `boxes` of it."""
    ordered = tuple(sorted(set(sources), key=lambda held: held.digest))
    if boxes is None:
        return _whole_plan(needs, ordered)
    return Plan(needs, boxes, ordered, [overlaps(needs, boxes, held) for held in ordered])


@lru_cache(maxsize=8)
def _whole_plan(needs: Needs, sources: tuple[Manifest, ...]) -> "Plan":
    return Plan(needs, needs.boxes, sources, [overlaps_of(needs, held) for held in sources])


def tile_by(boxes: Boxes, found: Sequence[Overlaps]) -> Tiling:
    nothing = boxes.take(np.zeros(0, dtype=np.int64))
    columns = zip(nothing, *(each.parts for each in found), strict=True)
    return tile(boxes, Boxes(*map(np.concatenate, columns)))


class Plan:
    """Parcels are numbered in the order of reading, and `gaps` are what no source has."""

    def __init__(
        self, needs: Needs, boxes: Boxes, sources: Sequence[Manifest], found: Sequence[Overlaps]
    ) -> None:
        self.needs = needs
        found = [_without_holes(held, each) for held, each in zip(sources, found, strict=True)]
        tiling = tile_by(boxes, found)
        self._tiles, self.gaps = tiling.tiles, tiling.tiles.take(tiling.depth == 0)
        self._supplies: WeakKeyDictionary[Manifest, Supply] = WeakKeyDictionary()
        self._members: dict[Manifest, tuple[Ints, Ints]] = {}
        starts = np.cumsum([0, *(len(each.held_row) for each in found)])
        ends = tiling.part.searchsorted(starts)
        for at, (held, each) in enumerate(zip(sources, found, strict=True)):
            pairs = slice(ends[at], ends[at + 1])
            self._members[held] = tiling.tile[pairs], each.held_row[tiling.part[pairs] - starts[at]]
        self._cut_into_parcels()

    def __len__(self) -> int:
        return len(self.row)

    @cached_property
    def spanning(self) -> Ints:
        """For each wanted block, how many parcels span it."""
        blocks = spread(self.first_block, self.block_count)
        return np.bincount(blocks, minlength=len(self.needs.wanted.blocks))

    def supply(self, held: Manifest) -> Supply:
        """A source that the plan was not made for has only those tiles that it has whole."""
        if (supply := self._supplies.get(held)) is None:
            tiles, rows = self._members.get(held) or self._tiles_inside(held)
            count = self._count[tiles]
            parcels, first = np.unique(
                self._number[spread(self._first[tiles], count)], return_index=True
            )
            slices = self._slices(held, np.repeat(rows, count)[first], parcels)
            block, _, exact = slices.blocks(held)
            fits = (nbytes := slices.nbytes(held)) <= BLOCK_BYTES
            parcels, slices = parcels[fits], slices.take(fits)
            dtype = held.dtype[slices.row]
            cast = (dtype != self.needs.wanted.dtype[self.row[parcels]]).any()
            block = np.where(exact, block, -1)[fits]
            verbatim = bool(not cast and (block >= 0).all())
            supply = Supply(parcels, block, slices, nbytes[fits], dtype if cast else None, verbatim)
            self._supplies[held] = supply
        return supply

    def pieces(
        self, held: Manifest, parcels: Ints, max_bytes: int, max_count: int = BATCH_BLOCKS
    ) -> list[Piece]:
        """The requests for exactly these parcels, which must be in the source's supply."""
        wanted, supply, pieces = self.needs.wanted, self.supply(held), []
        places = supply.parcels.searchsorted(parcels)
        whole = supply.block[places] >= 0
        for group in [places] if whole.all() else [places[whole], places[~whole]]:
            for batch in batches(supply.nbytes[group], max_bytes, max_count):
                at, dtype = group[batch], None
                some, blocks = supply.parcels[at], supply.block[at]
                theirs = compact(blocks) if blocks[0] >= 0 else supply.slices.take(at)
                if (
                    supply.dtype is not None
                    and (supply.dtype[at] != wanted.dtype[self.row[some]]).any()
                ):
                    dtype = supply.dtype[at]
                pieces.append(Piece(some, theirs, dtype))
        return pieces

    def boxes_of(self, parcels: Ints) -> Boxes:
        columns = (self._tile, self._start, self._length)
        return stretches(self._tiles, *(column[parcels] for column in columns))

    def _cut_into_parcels(self) -> None:
        tiles, wanted = self._tiles, self.needs.wanted
        shape, volume = tiles.high - tiles.low, tiles.volume
        # Each tile is cut to suit the source for which it is most nearly whole blocks.
        itemsize, phase, fit = (np.zeros_like(volume) for _ in range(3))
        for held, (mine, rows) in self._members.items():
            size = held.itemsize[rows]
            whole = self._boxes_in(held, rows, mine, np.zeros_like(rows), volume[mine])
            start, end = whole.span(held)
            suits = np.where(end - start == volume[mine] * size, 2 + (start % BLOCK_BYTES == 0), 1)
            better = suits > fit[mine]
            fit[mine[better]], phase[mine[better]] = suits[better], (start // size)[better]
            itemsize[mine] = np.maximum(itemsize[mine], size)
        step = BLOCK_BYTES // np.maximum(itemsize, 1)
        # A tile that must be packed is cut between its rows, so that each parcel is one copy.
        inner = dense_strides(shape, np.ones_like(step))
        unit = np.where(fit > 1, 1, (inner * (inner <= step[:, None])).max(axis=1))
        step -= step % unit
        phase = np.where(fit > 1, phase % step, 0)

        self._count = np.where(fit > 0, -(-(volume + phase) // step), 0)
        self._first = np.cumsum(self._count) - self._count
        owner = np.repeat(np.arange(len(step), dtype=np.int64), self._count)
        start = (np.arange(len(owner)) - self._first[owner]) * step[owner] - phase[owner]
        end, start = np.minimum(start + step[owner], volume[owner]), np.maximum(start, 0)
        rows = tiles.row[owner]
        ours = self._boxes_in(wanted, rows, owner, start, end - start)
        first_block, block_count, is_block = ours.blocks(wanted)

        # In the order of the wanted blocks, so that a relay finishes them as its readers ask.
        place = np.zeros(len(wanted.blocks), dtype=np.int64)
        place[self.needs.order] = np.arange(len(self.needs.order))
        order = np.argsort(place[first_block], kind="stable")
        self._number = np.empty_like(order)
        self._number[order] = np.arange(len(order))
        self._tile, self._start, self._length = owner[order], start[order], ours.length[order]
        self.wanted = ours.take(order)  # Where each parcel goes.
        self.row: Ints = self.wanted.row
        self.nbytes: Ints = self._length * itemsize[self._tile]
        self.wanted_bytes: Ints = self._length * wanted.itemsize[self.row]  # Once it is cast.
        self.first_block: Ints = first_block[order]
        self.block_count: Ints = block_count[order]
        self.is_block: Bools = is_block[order]
        self.is_all_blocks = bool(is_block.all())

    def _tiles_inside(self, held: Manifest) -> tuple[Ints, Ints]:
        parts, rows = overlaps(self.needs, self._tiles, held)
        whole = parts.volume == self._tiles.volume[parts.row]
        return parts.row[whole], rows[whole]

    def _slices(self, manifest: Manifest, rows: Ints, parcels: Ints) -> Slices:
        columns = (self._tile, self._start, self._length)
        return self._boxes_in(manifest, rows, *(column[parcels] for column in columns))

    def _boxes_in(
        self, manifest: Manifest, rows: Ints, tiles: Ints, start: Ints, length: Ints
    ) -> Slices:
        low, width = self._tiles.low[tiles], manifest.width
        shape = with_width(self._tiles.high[tiles] - low, width, 1)
        return Slices(rows, with_width(low, width, 0) - manifest.offset[rows], shape, start, length)


def _without_holes(held: Manifest, found: Overlaps) -> Overlaps:
    """Cut parts that skip whole blocks of their shard, which a holder would have to check too."""
    parts, rows = found
    for axis in range(min(parts.low.shape[1], held.width) - 1):
        shape, itemsize = with_width(parts.high - parts.low, held.width, 1), held.itemsize[rows]
        strides = dense_strides(held.shape[rows], itemsize)
        reach = ((shape - 1) * strides)[:, axis + 1 :].sum(axis=1)
        chosen = strides[:, axis] - reach > BLOCK_BYTES
        chosen &= shape[:, axis + 1 :].prod(axis=1) * itemsize >= _MIN_SLAB_BYTES
        if chosen.any():
            parts, origin = slabs(parts, axis, chosen)
            rows = rows[origin]
    return Overlaps(parts, rows)


def compact(numbers: Ints) -> Ints | slice:
    """A range where possible: indexing with one copies nothing and keeps the GIL."""
    if len(numbers) == 1 or (numbers[1:] - numbers[:-1] == 1).all():
        return slice(int(numbers[0]), int(numbers[-1]) + 1)
    return numbers
