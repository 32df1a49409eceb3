"""Cutting a slice out of bytes that cannot be touched where they lie, a span at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import pairwise

import numpy as np

from weightwire.memory.host import array_at
from weightwire.memory.regions import View

_SCRATCH_BYTES = 1 << 20

_Bytes = Callable[[int, int], AbstractContextManager[int]]
"""Gives the address of a copy of the bytes from one position to another."""


def fits_scratch(start: int, end: int) -> bool:
    return end - start <= _SCRATCH_BYTES


def cut_out(
    bytes_at: _Bytes, fits: Callable[[int, int], bool], view: View, into: np.ndarray
) -> None:
    """Get all that a slice spans, and cut the slice out."""
    for part, packed in fitting_parts(fits, view, into):
        with bytes_at(*span_of(part)) as address:
            packed[...] = array_at(address, *part[1:])


def span_of(view: View) -> tuple[int, int]:
    position, shape, word, strides = view
    reach = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return position, position + reach + word


def fitting_parts(
    fits: Callable[[int, int], bool], view: View, into: np.ndarray
) -> Iterator[tuple[View, np.ndarray]]:
    """A slice and where it goes, in halves until their spans fit."""
    if fits(*span_of(view)):
        yield view, into
        return
    position, shape, word, strides = view
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    for low, high in pairwise((0, shape[axis] // 2, shape[axis])):
        part = into[(slice(None),) * axis + (slice(low, high),)]
        half = View(position + low * strides[axis], part.shape, word, strides)
        yield from fitting_parts(fits, half, part)
