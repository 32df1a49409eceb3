"""A window: part of a `Memory`, presented as one run of bytes per block.

Transports and storage see only runs. A block that is already such a run is used where it lies. A
strided block, or one on a device that the transport cannot reach, has its run in a borrowed buffer:
`gather` fills the buffer from the tensors, and `scatter` empties it into them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from weightwire.layout.blocks import aligned, batches
from weightwire.layout.columns import Ints
from weightwire.layout.plan import Selection
from weightwire.memory.base import Extents, Memory
from weightwire.memory.buffers import Buffer, BufferPool
from weightwire.memory.digests import SUM64, Digests, digest_runs
from weightwire.memory.host import array_at
from weightwire.memory.lanes import run_lanes, usable_cores
from weightwire.memory.regions import HOST, View

_NONE = np.empty(0, dtype=np.int64)
_MAX_DIGEST_THREADS = 8


class Window:
    def __init__(
        self, memory: Memory, extents: Extents, staged: Ints, buffer: Buffer | None, budget: int
    ) -> None:
        self.memory = memory
        self.buffer = buffer
        self.runs = extents.runs
        self._extents = extents
        self._staged = staged
        self._budget = budget
        if buffer is not None:
            room = aligned(self.runs[staged, 1])
            if room.sum() > buffer.nbytes:
                raise ValueError("it is larger than a buffer")
            self.runs = self.runs.copy()
            self.runs[staged, 0] = buffer.address + np.cumsum(room) - room

    @property
    def devices(self) -> Ints:
        """Where each run is."""
        devices = self._extents.regions.device[self._extents.row]
        devices[self._staged] = HOST
        return devices

    def name_at(self, place: int) -> str:
        """The tensor that a run belongs to."""
        return self.memory.manifest.names[int(self._extents.shard[place])]

    def gather(self) -> None:
        self._copy(into_tensors=False)

    def scatter(self) -> None:
        self._copy(into_tensors=True)

    def digests(self, kind: str) -> Digests:
        """Digest each block. Buffer and tensors must agree, as after `gather` or `scatter`."""
        if kind != SUM64:
            return digest_runs(kind, self.runs)
        devices = self._extents.regions.device[self._extents.row]
        digests = np.empty(len(devices), dtype=np.uint64)
        for index in np.unique(devices).tolist():
            places = np.flatnonzero(devices == index)
            if index == HOST:
                digests[places] = digest_runs(kind, self.runs[places])
            else:
                digests[places] = self._sum64_on_device(places)
        return digests

    def _sum64_on_device(self, places: Ints) -> Digests:
        from weightwire.memory import device

        regions, rows, starts, runs, _ = self._extents

        def parts(place: int) -> list[tuple[Any, int]]:
            storage = self.memory.owners[regions.owner[rows[place]]]
            found = regions.parts(int(rows[place]), int(starts[place]), int(runs[place, 1]))
            return [(device.on_device(storage, view), at) for view, at in found]

        width = int(aligned(runs[places, 1]).max())
        step = max(self._budget // (3 * width), 1)
        groups = (places[at : at + step].tolist() for at in range(0, len(places), step))
        return np.concatenate([device.sum64(list(map(parts, group)), width) for group in groups])

    def _copy(self, into_tensors: bool) -> None:
        regions = self._extents.regions
        device_pairs = []
        for row, view, address in self._staged_views():
            if regions.device[row] == HOST:
                tensor, packed = array_at(*view), array_at(address, view.shape, view.word)
                np.copyto(*((tensor, packed) if into_tensors else (packed, tensor)))
            else:
                from weightwire.memory import device

                there = device.on_device(self.memory.owners[regions.owner[row]], view)
                here = device.on_host(address, view.shape, view.word)
                device_pairs.append((there, here) if into_tensors else (here, there))
        if device_pairs:
            device.copy_all(device_pairs)

    def _staged_views(self) -> Iterator[tuple[int, View, int]]:
        """Each (row, view, address in the buffer), with a row's consecutive blocks as one."""
        if self.buffer is None:
            return
        regions, rows, starts, _, _ = self._extents
        rows, starts = rows[self._staged], starts[self._staged]
        addresses, lengths = self.runs[self._staged].T
        follows = (np.diff(rows) == 0) & (np.diff(starts) == lengths[:-1])
        follows &= np.diff(addresses) == lengths[:-1]
        heads = np.flatnonzero(np.concatenate(([True], ~follows)))
        joined = (rows[heads], starts[heads], np.add.reduceat(lengths, heads), addresses[heads])
        for row, start, length, address in np.column_stack(joined).tolist():
            for view, place in regions.parts(row, start, length):
                yield row, view, address + place


@contextmanager
def open_window(
    memory: Memory, selection: Selection, pool: BufferPool, *, reach_devices: bool = False
) -> Iterator[Window]:
    """A window on at most `pool.slot_bytes`. With `reach_devices`, runs may be device memory."""
    extents = memory.placement.extents(selection)
    regions, staged, pinned = extents.regions, _NONE, False
    if not regions.plain:
        on_device = regions.device[extents.row] != HOST
        staged = np.flatnonzero(
            ~regions.contiguous[extents.row] | (on_device & (not reach_devices))
        )
        pinned = bool(on_device[staged].any())
    if len(staged):
        with pool.borrow(pinned) as buffer:
            yield Window(memory, extents, staged, buffer, pool.slot_bytes)
    else:
        yield Window(memory, extents, staged, None, pool.slot_bytes)


def digest_blocks(
    memory: Memory, kind: str, pool: BufferPool, blocks: Ints | None = None
) -> Digests:
    """Digest some blocks, or all, as they are now."""
    lengths = memory.manifest.blocks.length
    numbers = np.arange(len(lengths), dtype=np.int64) if blocks is None else blocks

    digests = np.empty(len(numbers), dtype=np.uint64)

    def digest(batch: slice) -> None:
        with open_window(memory, numbers[batch], pool, reach_devices=kind == SUM64) as window:
            window.gather()
            digests[batch] = window.digests(kind)

    lanes = min(pool.slots, usable_cores(), _MAX_DIGEST_THREADS)
    run_lanes(batches(lengths[numbers], pool.slot_bytes), digest, lanes)
    return digests
