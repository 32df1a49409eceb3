"""A window whose bytes arrive in another dtype. They are checked as they came, then converted."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from weightwire.layout.blocks import aligned
from weightwire.layout.columns import Ints
from weightwire.layout.dtypes import DTYPES, ITEMSIZE
from weightwire.memory.base import Extents, Memory
from weightwire.memory.buffers import Buffer, BufferPool
from weightwire.memory.device import copy_all, on_device, on_host
from weightwire.memory.digests import Digests, digest_runs
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.memory.regions import HOST
from weightwire.memory.window import Window


class CastWindow(Window):
    def __init__(self, memory: Memory, extents: Extents, arriving: Ints, buffer: Buffer) -> None:
        super().__init__(memory, extents, np.arange(len(arriving), dtype=np.int64), None, 0)
        lengths = extents.runs[:, 1] // extents.regions.itemsize[extents.row] * ITEMSIZE[arriving]
        room = aligned(lengths)
        self.runs = np.column_stack((buffer.address + np.cumsum(room) - room, lengths))
        self.buffer, self._arriving = buffer, arriving

    @property
    def is_on_host(self) -> bool:
        return True

    def digests(self, kind: str) -> Digests:
        return digest_runs(kind, self.runs)

    def scatter(self) -> None:
        regions, rows, starts, runs, shards = self._extents
        dtypes = self._arriving, self.memory.manifest.dtype[shards]
        table = np.column_stack((rows, starts, runs, self.runs, *dtypes)).tolist()
        pairs = []
        for row, start, target, room, address, length, *codes in table:
            theirs, ours = (getattr(torch, DTYPES[code].name) for code in codes)
            if theirs == ours:  # As bytes, which every dtype has.
                theirs = ours = torch.uint8
            values = torch.frombuffer(ADDRESS_SPACE[address : address + length], dtype=theirs)
            if regions.device[row] == HOST and regions.contiguous[row]:
                torch.frombuffer(ADDRESS_SPACE[target : target + room], dtype=ours).copy_(values)
                continue
            owner = self.memory.owners[regions.owner[row]]
            for view, place in regions.parts(row, start, room):
                words = on_host(*view) if regions.device[row] == HOST else on_device(owner, view)
                tensor, first = words.view(ours), place // ours.itemsize
                pairs.append((tensor, values[first : first + tensor.numel()].view(tensor.shape)))
        copy_all(pairs)


@contextmanager
def open_cast_window(
    memory: Memory, extents: Extents, arriving: Ints, pool: BufferPool, portion_bytes: int = 0
) -> Iterator[Window]:
    """`arriving` has the dtype of each run, in which all of them must fit one buffer."""
    pinned = bool((extents.regions.device[extents.row] != HOST).any())
    with pool.borrow(pinned, portion_bytes) as buffer:
        yield CastWindow(memory, extents, arriving, buffer)
