"""`Shard`: how a caller says that a tensor is only a box of a larger one."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightwire.errors import InvalidInput

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Shard:
    """`tensor` is the box that starts at `offset` in a tensor of `global_shape`."""

    tensor: "torch.Tensor"
    offset: Sequence[int]
    global_shape: Sequence[int]

    def __post_init__(self) -> None:
        try:
            offset = tuple(map(operator.index, self.offset))
            global_shape = tuple(map(operator.index, self.global_shape))
            shape = tuple(self.tensor.shape)
        except (TypeError, AttributeError):
            raise InvalidInput(
                "A Shard takes a tensor, then its offset and global shape as tuples of integers"
            ) from None
        if not len(shape) == len(offset) == len(global_shape) or not all(
            0 <= at <= whole - size and whole < 2**62
            for at, size, whole in zip(offset, shape, global_shape, strict=True)
        ):
            raise InvalidInput(
                f"A Shard of shape {shape} at {offset} does not lie inside the shape {global_shape}"
            )
        object.__setattr__(self, "offset", offset)
        object.__setattr__(self, "global_shape", global_shape)
