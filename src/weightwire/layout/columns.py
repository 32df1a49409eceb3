"""Helpers for tables that keep one numpy array per column, and no object per tensor."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def ints(values: Sequence[int] | Sequence[Sequence[int]]) -> Ints:
    return np.array(values, dtype=np.int64)


def padded(flat: Ints, ndim: Ints, fill: int) -> Ints:
    """Lay rows of `ndim` values each, given end to end, into a matrix of at least one column."""
    width = int(ndim.max(initial=1))
    matrix = np.full((len(ndim), width), fill, dtype=np.int64)
    matrix[np.arange(width) < ndim[:, None]] = flat
    return matrix


def with_width(matrix: Ints, width: int, fill: int) -> Ints:
    """Add or drop padding columns, so that tables of different widths can be compared."""
    if matrix.shape[1] >= width:
        return matrix[:, :width]
    return np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])), constant_values=fill)


def spread(first: Ints, count: Ints) -> Ints:
    """The ranges `first[i]` to `first[i] + count[i]`, end to end."""
    offsets = np.cumsum(count) - count
    values: Ints = np.repeat(first - offsets, count) + np.arange(count.sum(), dtype=np.int64)
    return values


def distinct(values: Ints) -> Ints:
    """In order. `np.unique` hashes them first, which is far slower for those nearly in order."""
    values = np.sort(values, kind="stable")
    new = np.ones(len(values), dtype=bool)
    new[1:] = values[1:] != values[:-1]
    return values[new]


def sizes(shape: Ints, itemsize: Ints) -> Ints:
    nbytes: Ints = shape.prod(axis=1) * itemsize
    return nbytes


def dense_strides(shape: Ints, itemsize: Ints) -> Ints:
    """The byte strides of row-major tensors."""
    strides = np.ones_like(shape)
    strides[:, :-1] = np.cumprod(shape[:, :0:-1], axis=1)[:, ::-1]
    strides *= itemsize[:, None]
    return strides
