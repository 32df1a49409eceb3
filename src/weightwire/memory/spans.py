"""Cutting a slice out of bytes that cannot be touched where they lie, a span at a time."""

from collections.abc import Callable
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
    """Get all that a slice spans, in halves until those fit, and cut the slice out."""
    position, shape, word, strides = view
    end = position + word + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if fits(position, end):
        with bytes_at(position, end) as address:
            into[...] = array_at(address, shape, word, strides)
        return
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    for low, high in pairwise((0, shape[axis] // 2, shape[axis])):
        part = into[(slice(None),) * axis + (slice(low, high),)]
        cut_out(
            bytes_at, fits, View(position + low * strides[axis], part.shape, word, strides), part
        )
