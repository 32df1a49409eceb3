"""Host memory that weightwire allocates itself, as one mapping with huge pages."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from weightwire.errors import InvalidInput
from weightwire.layout.columns import Ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.slices import Slices
from weightwire.memory.base import Memory, Placement
from weightwire.memory.host import allocate
from weightwire.memory.overlap import merged_spans
from weightwire.memory.regions import HOST

if TYPE_CHECKING:
    import torch

_ALIGNMENT = 64  # What torch's own allocator gives, and its kernels like.


def allocate_for(manifest: Manifest, *, on_disk: bool = False) -> Memory:
    """Contiguous memory for every shard. Tied shards share theirs."""
    room = -(-manifest.own_bytes // _ALIGNMENT) * _ALIGNMENT
    pages = allocate(int(room.sum()), on_disk=on_disk)
    address = pages.ctypes.data + (np.cumsum(room) - room)[manifest.tie]
    return Memory(Placement.dense(manifest, address, np.zeros_like(address)), [pages])


def allocate_replica(memory: Memory, rows: Ints, *, on_disk: bool) -> Memory:
    """Scratch memory in which these rows overlap each other just as they do in `memory`."""
    manifest = memory.manifest.untied(rows)
    regions = memory.placement.regions.cut(Slices.whole(memory.manifest, rows))
    start, end = merged_spans(regions.address, regions.end)
    pages = allocate(int((end - start).sum()), on_disk=on_disk)
    shift = pages.ctypes.data + np.cumsum(end - start) - end
    address = regions.address + shift[np.searchsorted(start, regions.address, side="right") - 1]
    moved = replace(
        regions, address=address, device=np.full_like(rows, HOST), owner=np.zeros_like(rows)
    )
    return Memory(Placement(manifest, moved), [pages])


def as_tensors(memory: Memory) -> dict[str, "torch.Tensor"]:
    """Tensors over the result of `allocate_for`. Each keeps the whole mapping alive."""
    try:
        import torch
    except ImportError:
        raise InvalidInput("`tensors` needs torch: install it with `pip install torch`") from None

    manifest, (pages,) = memory.manifest, memory.owners
    starts = (memory.placement.regions.address - pages.ctypes.data).tolist()
    tensors: dict[str, torch.Tensor] = {}
    for row, (name, start) in enumerate(zip(manifest.names, starts, strict=True)):
        shape, dtype_name = manifest.tensor(row)
        if (dtype := getattr(torch, dtype_name, None)) is None:
            raise InvalidInput(f"{name!r} is {dtype_name}, which needs a newer torch")
        if not manifest.leads[row]:
            tensors[name] = tensors[manifest.names[manifest.tie[row]]]
        elif nbytes := manifest.own_bytes[row]:
            tensors[name] = torch.frombuffer(pages[start : start + nbytes], dtype=dtype).view(shape)
        else:
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
    return tensors
