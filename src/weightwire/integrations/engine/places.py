"""Views as numbers, so that one found in a trace can be made again over other memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

MAX_BOXES = 4096  # For one copy. A finer pattern is quicker as a whole tensor.
_Axis = tuple[int, int, int]  # A size, its stride in the source, and its stride in the destination.


class Place(NamedTuple):
    """A view of a block of bytes. Strides and the offset count elements."""

    block: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, block: int, tensor: Tensor) -> "Place":
        offset = int(tensor.storage_offset())
        return cls(block, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> range:
        """From its first byte to its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        start = self.offset * self.dtype.itemsize
        return range(start, start + (last + 1) * self.dtype.itemsize if self.nbytes else start)

    def over(self, block: Tensor) -> Tensor:
        """`block` is bytes, at an address that suits any dtype."""
        offset = self.offset + int(block.storage_offset()) // self.dtype.itemsize
        empty = torch.empty(0, dtype=self.dtype, device=block.device)
        return empty.set_(block.untyped_storage(), offset, self.shape, self.stride)


class Part(NamedTuple):
    """The box of a version's tensor that starts at `corner`, and has the shape of its place."""

    place: Place
    corner: tuple[int, ...]


def bytes_of(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def storage_id(tensor: Tensor) -> int:
    """Unlike an address, it tells meta tensors apart."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def parts_of(target: Place, source: Place, whole: Sequence[int]) -> list[Part] | None:
    """A copy from a view of a contiguous tensor of the shape `whole`, as boxes of that tensor.

    `None` if it cannot be said so.
    """
    block, dtype, shape, stride, offset = target
    parts = _parts_of(Place(0, dtype, shape, stride, 0), source, tuple(whole))
    return parts and [
        Part(Place(block, dtype, place.shape, place.stride, offset + place.offset), corner)
        for place, corner in parts
    ]


@lru_cache(maxsize=64)  # Thousands of experts are copied alike.
def _parts_of(target: Place, source: Place, whole: tuple[int, ...]) -> list[Part] | None:
    last = zip(reversed(source.shape), reversed(target.shape), strict=False)
    if len(source.shape) > len(target.shape) or any(a != b and a != 1 for a, b in last):
        return None  # torch refuses it.
    if not target.nbytes:
        return []
    axes = [
        [axis for axis in zip(view.shape, view.stride, strict=True) if axis[0] != 1]
        for view in (source, target)
    ]
    sizes = [[size for size, _ in each] for each in axes]
    if sizes[0] != sizes[1] or not all(step for each in axes for _, step in each):
        return None
    steps = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    groups = _by_dimension([(n, a, b) for (n, a), (_, b) in zip(*axes, strict=True)], whole, steps)
    if groups is None:
        return None
    shape, stride, repeats = [], [], []
    for group, step in zip(groups, steps, strict=True):
        size, _, own_step = group.pop() if group and group[-1][1] == step else (1, 0, 1)
        while size > 1 and group and group[-1][1:] == (size * step, size * own_step):
            size *= group.pop()[0]
        shape.append(size)
        stride.append(own_step)
        repeats += group
    if math.prod(size for size, _, _ in repeats) > MAX_BOXES:
        return None
    parts = []
    for moves in product(*([(i * a, i * b) for i in range(n)] for n, a, b in repeats)):
        start = source.offset + sum(move for move, _ in moves)
        corner = tuple(start // step % size for step, size in zip(steps, whole, strict=True))
        if any(at + n > size for at, n, size in zip(corner, shape, whole, strict=True)):
            return None
        offset = target.offset + sum(move for _, move in moves)
        place = Place(target.block, target.dtype, tuple(shape), tuple(stride), offset)
        parts.append(Part(place, corner))
    return parts


def _by_dimension(
    axes: list[_Axis], whole: Sequence[int], steps: list[int]
) -> list[list[_Axis]] | None:
    """The view's axes that move along each dimension of the tensor, outermost first."""
    groups: list[list[_Axis]] = [[] for _ in whole]
    while axes:
        size, step, own_step = axes.pop()
        at = next(d for d, each in enumerate(steps) if each <= step)
        length = whole[at] * steps[at]
        if (size - 1) * step >= length:  # It goes on into the dimensions above.
            inner = length // step
            if length % step or size % inner:
                return None
            axes.append((size // inner, length, own_step * inner))
            size = inner
        groups[at].append((size, step, own_step))
    return [sorted(group, key=lambda axis: -axis[1]) for group in groups]
