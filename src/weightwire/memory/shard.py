"""`Shard`: how a caller says that a tensor is only a box of a larger one."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

from weightwire.errors import InvalidInput

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Shard:
    """`tensor` is the box that starts at `offset` in a tensor of `global_shape`.

    `shape` is that of the box, where `tensor` splits its dimensions: the queries of an interleaved
    QKV weight are a view of (groups, rows, columns) over a box of (groups * rows, columns).
    """

    tensor: "torch.Tensor"
    offset: Sequence[int]
    global_shape: Sequence[int]
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        try:
            offset = tuple(map(operator.index, self.offset))
            global_shape = tuple(map(operator.index, self.global_shape))
            view = tuple(self.tensor.shape)
            shape = view if self.shape is None else tuple(map(operator.index, self.shape))
        except (TypeError, AttributeError):
            raise InvalidInput(
                "A Shard takes a tensor, then its offset and shapes as tuples of integers"
            ) from None
        if not len(shape) == len(offset) == len(global_shape) or not all(
            0 <= at <= whole - size and size >= 0 and whole < 2**62
            for at, size, whole in zip(offset, shape, global_shape, strict=True)
        ):
            raise InvalidInput(
                f"A Shard of shape {shape} at {offset} does not lie inside the shape {global_shape}"
            )
        if shape != view and not _splits(view, shape):
            raise InvalidInput(
                f"A Shard's tensor of shape {view} does not split the dimensions of its box, "
                f"{shape}: view it so that each of the box's is one or more of the tensor's"
            )
        object.__setattr__(self, "offset", offset)
        object.__setattr__(self, "global_shape", global_shape)
        object.__setattr__(self, "shape", shape)

    def _boxes(self) -> Iterator[tuple["torch.Tensor", tuple[int, ...]]]:
        """Views with one dimension for each of the global tensor's, and their offsets."""
        tensor, shape = self.tensor, tuple(self.shape or ())
        if tensor.shape == shape or not tensor.numel():
            yield tensor if tensor.shape == shape else tensor.view(shape), tuple(self.offset)
            return
        axes = [(n, step) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
        runs = [_runs(axes, size) for size in shape]
        sizes, strides = [run[0] for run in runs], [run[1] for run in runs]
        for corner in product(*(enumerate(starts) for _, _, starts in runs)):
            start = tensor.storage_offset() + sum(start for _, start in corner)
            places = zip(self.offset, corner, sizes, strict=True)
            offset = tuple(at + index * size for at, (index, _), size in places)
            yield tensor.detach().as_strided(sizes, strides, start), offset


def _splits(view: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    def ends(sizes: tuple[int, ...]) -> set[int]:
        return {math.prod(sizes[:axis]) for axis in range(len(sizes) + 1)}

    volume = math.prod(shape)
    return volume == math.prod(view) and (not volume or ends(shape) <= ends(view))


def _runs(axes: list[tuple[int, int]], size: int) -> tuple[int, int, list[int]]:
    """Take the (size, stride) that make up one of a box's dimensions off the front of `axes`.

    Returns the length and the stride of its evenly spaced runs, and where each starts.
    """
    taken: list[tuple[int, int]] = []
    while math.prod(count for count, _ in taken) < size:
        taken.append(axes.pop(0))
    length, stride = taken.pop() if taken else (1, 1)
    while taken and taken[-1][1] == length * stride:
        length *= taken.pop()[0]
    steps = (range(0, count * step, step) if step else [0] * count for count, step in taken)
    return length, stride, list(map(sum, product(*steps)))
