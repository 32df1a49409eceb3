"""A `DTensor` as the boxes that this rank has of it. Nothing here communicates.

torch's own helper gives one offset, which is silently wrong for a strided shard that is not a box.
So the placements are applied to the indices themselves, in the order of the mesh.
"""

import sys
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor

from weightwire.errors import InvalidInput
from weightwire.layout.columns import Ints
from weightwire.memory.shard import Shard

_Shape = tuple[int, ...]
_Cut = tuple[int, int, int, int]  # Dimension, chunks, this rank's chunk, and the strided factor.
_Part = tuple[tuple[slice, ...], _Shape]  # Of the local tensor, and its offset in the global one.


def dtensor_type() -> Any:
    """Whoever has one has imported it, which takes too long to do for those who have none."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None) or ()


def shards_of(name: str, dtensor: Any) -> list[Shard]:
    views, shape = boxes_of(name, dtensor, {})
    return [Shard(view, offset, shape) for view, offset in views]


def boxes_of(
    name: str, dtensor: Any, known: dict[Any, Any]
) -> tuple[list[tuple[Tensor, _Shape]], _Shape]:
    """Views with their offsets, and the global shape. `known` is a cache for one state dict."""
    spec, local = dtensor._spec, dtensor._local_tensor
    key = (id(spec.mesh), spec.placements, spec.shape)
    if (layout := known.get(key)) is None:
        shape = tuple(spec.shape)
        cuts = _cuts(name, spec.mesh, spec.placements, len(shape))
        layout = known[key] = (shape, *(_parts(shape, cuts) if cuts is not None else (None, [])))
    shape, local_shape, parts = layout
    if type(local) is not Tensor and hasattr(local, "trigger_wait"):  # A collective's result.
        local = local.trigger_wait()
    if local.shape != local_shape and (parts or local.numel()):
        raise InvalidInput(
            f"{name!r} is a DTensor whose placements give this rank {local_shape}, but it has "
            f"{tuple(local.shape)}: pass it as a Shard, with its true offset"
        )
    if len(parts) == 1:
        return [(local, parts[0][1])], shape
    if not parts:  # An empty shard still says what the tensor is.
        return [(local.new_empty([0] * len(shape)), (0,) * len(shape))] if shape else [], shape
    return [(local.detach()[where], offset) for where, offset in parts], shape


def _cuts(name: str, mesh: Any, placements: Any, ndim: int) -> tuple[_Cut, ...] | None:
    """`None` for a rank that is outside the mesh."""
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    cuts = []
    for placement, chunks, chunk in zip(placements, mesh.shape, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            factor = int(getattr(placement, "split_factor", 1))
            cuts.append((placement.dim % ndim, chunks, chunk, factor))
        elif not placement.is_replicate():
            raise InvalidInput(
                f"{name!r} is a DTensor with the placement {placement!r}, so no rank has its "
                "values: redistribute it to Shard or Replicate first"
            )
    return tuple(cuts)


@lru_cache(maxsize=1024)
def _parts(shape: _Shape, cuts: tuple[_Cut, ...]) -> tuple[_Shape, list[_Part]]:
    """The local tensor's shape, and the boxes in it."""
    runs = [[(slice(0, size), 0)] if size else [] for size in shape]
    indices: dict[int, Ints] = {}
    for dim, chunks, chunk, factor in cuts:
        before = indices.get(dim, np.arange(shape[dim], dtype=np.int64))
        groups = (_chunk(before, factor, group) for group in range(factor))
        indices[dim] = np.concatenate([_chunk(group, chunks, chunk) for group in groups])
    for dim, kept in indices.items():
        starts = np.flatnonzero(np.diff(kept, prepend=-2) != 1).tolist()
        ends = [*starts[1:], len(kept)]
        runs[dim] = [(slice(a, b), int(kept[a])) for a, b in zip(starts, ends, strict=False)]
    local = tuple(len(indices[d]) if d in indices else size for d, size in enumerate(shape))
    return local, [(tuple(r[0] for r in box), tuple(r[1] for r in box)) for box in product(*runs)]


def _chunk(indices: Ints, chunks: int, chunk: int) -> Ints:
    """As `torch.chunk` cuts: all but the last are full, and those after it are empty."""
    size = -(-len(indices) // chunks)
    return indices[chunk * size : (chunk + 1) * size]
