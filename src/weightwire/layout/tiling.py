"""Cutting many boxes by many others at once, with no loop over either."""

from typing import NamedTuple

import numpy as np

from weightwire.layout.boxes import stretch
from weightwire.layout.columns import Bools, Ints, distinct, ints, spread


class Boxes(NamedTuple):
    """Boxes in the coordinates of their whole tensors. What `row` counts is up to the caller."""

    row: Ints
    low: Ints
    high: Ints

    def take(self, which: Ints | Bools) -> "Boxes":
        return Boxes(self.row[which], self.low[which], self.high[which])

    @property
    def volume(self) -> Ints:
        volume: Ints = (self.high - self.low).prod(axis=1)
        return volume


class Tiling(NamedTuple):
    tiles: Boxes  # They partition the boxes, in their order and with their `row`.
    tile: Ints  # With `part`: each pair of a tile and a part that contains it.
    part: Ints

    @property
    def depth(self) -> Ints:
        """How many parts contain each tile. A tile with none is a gap."""
        return np.bincount(self.tile, minlength=len(self.tiles.row))


def tile(boxes: Boxes, parts: Boxes) -> Tiling:
    """Cut boxes until no tile straddles a part. Each part lies inside the box that its `row` names.

    One axis at a time, and each slab only by the parts that reach it, so that a staircase of n
    parts gives about n tiles and not a grid of their square.
    """
    tiles, cell, part = boxes, parts.row, np.arange(len(parts.row), dtype=np.int64)
    for axis in range(boxes.low.shape[1]):
        floor, size = tiles.low[:, axis], tiles.high[:, axis] - tiles.low[:, axis]
        low, high = parts.low[part, axis] - floor[cell], parts.high[part, axis] - floor[cell]
        if not low.any() and (high == size[cell]).all():
            continue
        # Lay the tiles end to end on one line, with a step between them, and mark every edge.
        base = np.cumsum(size + 1) - size - 1
        low, high = low + base[cell], high + base[cell]
        marks = distinct(np.concatenate((base, base + size, low, high)))
        owner = base.searchsorted(marks, side="right") - 1
        opens = np.flatnonzero(owner[:-1] == owner[1:])
        owner = owner[opens]
        shift, tiles = (floor - base)[owner], tiles.take(owner)
        tiles.low[:, axis], tiles.high[:, axis] = marks[opens] + shift, marks[opens + 1] + shift
        first = marks.searchsorted(low)
        count = marks.searchsorted(high) - first
        # Each earlier tile has one mark more than it has new tiles.
        cell, part = spread(first - cell, count), np.repeat(part, count)
    return Tiling(tiles, cell, part)


def slabs(boxes: Boxes, axis: int, chosen: Bools) -> tuple[Boxes, Ints]:
    """Cut the chosen boxes into slabs one element thick. Also returns the box that each is from."""
    count = np.where(chosen, boxes.high[:, axis] - boxes.low[:, axis], 1)
    origin = np.repeat(np.arange(len(count), dtype=np.int64), count)
    cut = boxes.take(origin)
    cut.low[:, axis] = spread(boxes.low[:, axis], count)
    cut.high[:, axis] = np.where(chosen[origin], cut.low[:, axis] + 1, cut.high[:, axis])
    return cut, origin


def stretches(boxes: Boxes, box: Ints, start: Ints, count: Ints) -> Boxes:
    """The boxes, in order, that hold `count` elements from `start` of each row-major `box`."""
    if not len(box):
        return boxes.take(box)
    order = np.lexsort((start, box))
    box, start, end = box[order], start[order], (start + count)[order]
    opens = np.flatnonzero(np.r_[True, (box[1:] != box[:-1]) | (start[1:] != end[:-1])])
    box, start, end = box[opens], start[opens], end[np.r_[opens[1:], len(end)] - 1]
    whole = end - start == boxes.volume[box]
    width = boxes.low.shape[1]
    parts = ints(
        [
            (at, *part.offset, *part.shape)
            for at, *ends in np.column_stack((box, start, end))[~whole].tolist()
            for part in stretch(tuple((boxes.high[at] - boxes.low[at]).tolist()), *ends)
        ]
    ).reshape(-1, 1 + 2 * width)
    origin = np.concatenate((box[whole], parts[:, 0]))
    found, rest = boxes.take(origin), slice(int(whole.sum()), None)
    found.low[rest] += parts[:, 1 : 1 + width]
    found.high[rest] = found.low[rest] + parts[:, 1 + width :]
    return found.take(np.argsort(origin, kind="stable"))
