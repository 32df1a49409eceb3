"""The geometry of boxes: rectangular parts of a tensor, counted in elements."""

import math
from collections.abc import Iterator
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
