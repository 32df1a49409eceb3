"""The geometry of boxes: rectangular parts of a tensor, counted in elements."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(*self, strict=True))


def intersect(a: Box, b: Box) -> Box | None:
    low = tuple(map(max, a.offset, b.offset))
    high = (min(x.stop, y.stop) for x, y in zip(a.slices, b.slices, strict=True))
    shape = tuple(stop - start for start, stop in zip(low, high, strict=True))
    return Box(low, shape) if all(size > 0 for size in shape) else None


def subtract(box: Box, inner: Box) -> list[Box]:
    """Disjoint boxes that cover what `inner`, which lies inside `box`, leaves of it."""
    rest = []
    for axis, (outer, kept) in enumerate(zip(box.slices, inner.slices, strict=True)):
        for start, stop in ((outer.start, kept.start), (kept.stop, outer.stop)):
            if start < stop:
                offset = (*inner.offset[:axis], start, *box.offset[axis + 1 :])
                shape = (*inner.shape[:axis], stop - start, *box.shape[axis + 1 :])
                rest.append(Box(offset, shape))
    return rest


def cover(box: Box, candidates: Iterable[Box]) -> list[tuple[int, Box]] | None:
    """Tile `box` with parts of the candidates, each with its candidate's place. `None` on a gap."""
    gaps, parts = [box] if box.volume else [], []
    for place, candidate in enumerate(candidates):
        remaining = []
        for gap in gaps:
            if (part := intersect(gap, candidate)) is None:
                remaining.append(gap)
            else:
                parts.append((place, part))
                remaining += subtract(gap, part)
        gaps = remaining
    return None if gaps else parts


def stretch(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """The boxes that hold elements `start` to `stop` of a row-major tensor, in order."""
    units = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        offset = tuple(start // unit % size for unit, size in zip(units, shape, strict=True))
        axis = next(a for a, unit in enumerate(units) if start % unit == 0 and unit <= stop - start)
        steps = min(shape[axis] - offset[axis], (stop - start) // units[axis])
        yield Box(offset, (*[1] * axis, steps, *shape[axis + 1 :]))
        start += steps * units[axis]


def split(box: Box, max_volume: int) -> Iterator[Box]:
    """Cut a box along its leading axes into boxes of at most `max_volume` elements."""
    units = (math.prod(box.shape[axis:]) for axis in range(len(box.shape) + 1))
    unit = next(unit for unit in units if unit <= max_volume)
    step = max_volume // unit * unit
    for start in range(0, box.volume, step):
        for part in stretch(box.shape, start, min(start + step, box.volume)):
            yield Box(tuple(map(sum, zip(box.offset, part.offset, strict=True))), part.shape)
