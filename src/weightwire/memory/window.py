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
from weightwire.layout.slices import Selection
from weightwire.memory import device_buffers, driver
from weightwire.memory.base import Extents, Memory
from weightwire.memory.buffers import Buffer, BufferPool
from weightwire.memory.digests import SUM64, Digests, digest_runs
from weightwire.memory.host import array_at
from weightwire.memory.lanes import run_lanes, usable_cores
from weightwire.memory.mapped import careful_copy_of, copy_carefully
from weightwire.memory.packing import copy_small
from weightwire.memory.regions import HOST, View
from weightwire.memory.spans import cut_out, fits_scratch

_NONE = np.empty(0, dtype=np.int64)
_FIRST = np.zeros(1, dtype=np.int64)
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

    @property
    def has_device_runs(self) -> bool:
        return not self._extents.regions.plain and bool((self.devices != HOST).any())

    @property
    def is_on_host(self) -> bool:
        """Whether all its tensors are."""
        regions = self._extents.regions
        return regions.plain or bool((regions.device[self._extents.row] == HOST).all())

    @property
    def gpu(self) -> int | None:
        """The NVIDIA GPU that has all its tensors, if one does."""
        return _gpu_of(self._extents)

    @property
    def has_kernel(self) -> bool:
        return self.memory.has_kernel and self._extents.regions.all_contiguous

    def name_at(self, place: int) -> str:
        """The tensor that a run belongs to."""
        return self.memory.manifest.names[int(self._extents.shard[place])]

    def gather(self) -> None:
        self._copy(into_tensors=False)

    def gather_in_steps(self, ends: list[int]) -> Iterator[None]:
        """For host memory. Pauses each time that the runs before the next end are in place."""
        regions, rows, starts, _, _ = self._extents
        left = self._copy_small(self._staged, into_tensors=False)
        jobs = np.column_stack((left, rows[left], starts[left], self.runs[left]))[::-1].tolist()
        for end in ends:
            while jobs and jobs[-1][0] < end:
                _, row, start, address, length = jobs.pop()
                for view, place in regions.parts(row, start, length):
                    np.copyto(array_at(address + place, view.shape, view.word), array_at(*view))
            yield

    def scatter(self) -> None:
        self._copy(into_tensors=True)

    def fill_from_gpu(self, addresses: Ints) -> None:
        """In place of filling its runs, from a copy of each that its `gpu` can reach."""
        self._copy_within_gpu(addresses, into_tensors=True)
        self.buffer = None  # So that `scatter` leaves the tensors alone.

    def digests(self, kind: str) -> Digests:
        """Digest each block. Buffer and tensors must agree, as after `gather` or `scatter`."""
        if kind != SUM64 and self.is_on_host:
            return digest_runs(kind, self.runs)
        digests = np.empty(len(self.runs), dtype=np.uint64)
        for device, contiguous, places in self._alike(np.arange(len(digests), dtype=np.int64)):
            if device is not None and (contiguous or self._gpu_reaches_buffer):
                runs = self._extents.runs if contiguous else self.runs
                places = _digest_by_kernel(device, kind, runs, places, digests)
            if not len(places):
                continue
            if device is None or kind != SUM64:
                digests[places] = digest_runs(kind, self.runs[places])
            else:
                digests[places] = self._sum64_by_torch(places)
        return digests

    @property
    def _gpu_reaches_buffer(self) -> bool:
        return self.buffer is not None and (self.buffer.pinned or bool(self.buffer.handle))

    def _sum64_by_torch(self, places: Ints) -> Digests:
        from weightwire.memory.device import on_device
        from weightwire.memory.device_digests import sum64_of_parts

        runs = self._extents.runs[places]
        width = int(aligned(runs[:, 1]).max())
        step, digests = max(self._budget // (3 * width), 1), []
        for group in np.split(places, range(step, len(places), step)):
            views = self._views(group, width * np.arange(len(group), dtype=np.int64))
            parts = [(on_device(owner, view), place) for owner, view, place in views]
            digests.append(sum64_of_parts(parts, len(group), width))
        return np.concatenate(digests)

    def _copy(self, into_tensors: bool) -> None:
        if self.buffer is None:
            return
        for device, contiguous, places in self._alike(self._staged):
            if device is not None:
                self._copy_on(device, contiguous, places, into_tensors)
                continue
            if not len(places := self._copy_small(places, into_tensors)):
                continue
            for _, view, address in self._views(places, self.runs[places, 0]):
                tensor, packed = array_at(*view), array_at(address, view.shape, view.word)
                np.copyto(*((tensor, packed) if into_tensors else (packed, tensor)))

    def _copy_small(self, places: Ints, into_tensors: bool) -> Ints:
        """Returns the places that are left."""
        regions, rows = self._extents.regions, self._extents.row[places]
        return places[~copy_small(regions, rows, self.runs[places], into_tensors=into_tensors)]

    def _copy_on(self, device: Any, contiguous: bool, places: Ints, into_tensors: bool) -> None:
        from weightwire.memory.device import copies_runs, copy_all, copy_runs, on_device, on_host

        addresses = self.runs[places, 0]
        if contiguous and copies_runs(device):
            heads, lengths = self._stretches(places, addresses)
            there, here = self._extents.runs[places[heads], 0], addresses[heads]
            targets, sources = (there, here) if into_tensors else (here, there)
            return copy_runs(device, targets, sources, lengths)
        pairs = [
            (on_device(owner, view), on_host(address, view.shape, view.word))
            for owner, view, address in self._views(places, addresses)
        ]
        copy_all(pairs if into_tensors else [(packed, tensor) for tensor, packed in pairs])

    def _copy_within_gpu(self, addresses: Ints, *, into_tensors: bool) -> None:
        from weightwire.memory.device import copy_blocks, kernel_pays, on_device

        index = int(self._extents.regions.device[self._extents.row[0]])
        for device, contiguous, places in self._alike(np.arange(len(addresses), dtype=np.int64)):
            there = addresses[places]
            if contiguous:
                here, lengths = self._extents.runs[places].T
                targets, sources = (here, there) if into_tensors else (there, here)
                heads, joined = self._stretches(places, there)
                if kernel_pays(device, len(heads)):
                    copy_blocks(device, targets, sources, lengths)
                else:
                    device_buffers.copy_runs(device, index, targets[heads], sources[heads], joined)
                continue
            room = aligned(lengths := self.runs[places, 1])
            views = self._views(places, offsets := np.cumsum(room) - room)
            parts = [(on_device(owner, view), place) for owner, view, place in views]
            runs = np.column_stack((there, lengths, offsets))
            device_buffers.copy_strided(parts, index, runs, into_tensors=into_tensors)

    def _alike(self, places: Ints) -> Iterator[tuple[Any, bool, Ints]]:
        """Group places by their tensors' torch device (`None` for the host) and contiguity."""
        regions, rows = self._extents.regions, self._extents.row[places]
        kinds = regions.kind[rows]
        for kind in set(kinds.tolist()):
            members = places[kinds == kind]
            row = self._extents.row[members[0]]
            owner = self.memory.owners[regions.owner[row]]
            device = None if regions.device[row] == HOST else owner.device
            yield device, bool(regions.contiguous[row]), members

    def _stretches(self, places: Ints, addresses: Ints) -> tuple[Ints, Ints]:
        """Join a row's consecutive blocks that are packed end to end: each first, and its bytes."""
        rows, starts = self._extents.row[places], self._extents.start[places]
        lengths = self.runs[places, 1]
        if len(places) == 1:
            return _FIRST, lengths
        opens = np.ones(len(places), dtype=bool)
        opens[1:] = (rows[1:] != rows[:-1]) | (starts[1:] != (starts + lengths)[:-1])
        opens[1:] |= addresses[1:] != (addresses + lengths)[:-1]
        heads = np.flatnonzero(opens)
        return heads, np.add.reduceat(lengths, heads)

    def _views(self, places: Ints, addresses: Ints) -> Iterator[tuple[Any, View, int]]:
        """Each (owner, view, address) that packs these blocks at these addresses."""
        regions, rows, starts, _, _ = self._extents
        heads, lengths = self._stretches(places, addresses)
        joined = (rows[places[heads]], starts[places[heads]], lengths, addresses[heads])
        for row, start, length, address in np.column_stack(joined).tolist():
            for view, place in regions.parts(row, start, length):
                yield self.memory.owners[regions.owner[row]], view, address + place


class _CarefulWindow(Window):
    """On mapped files, which anybody may cut short. All its runs are copies in the buffer."""

    def gather(self) -> None:
        regions, rows, starts, runs, _ = self._extents
        table = np.column_stack((rows, starts, runs[:, 0], self.runs)).tolist()
        for row, start, source, address, length in table:
            if regions.contiguous[row]:
                copy_carefully(address, source, length)
                continue
            for view, place in regions.parts(row, start, length):
                packed = array_at(address + place, view.shape, view.word)
                cut_out(careful_copy_of, fits_scratch, view, packed)


class _GpuWindow(Window):
    """All its runs are copies in a buffer on the tensors' own GPU."""

    def gather(self) -> None:
        self._copy_within_gpu(self.runs[:, 0], into_tensors=False)


def _gpu_of(extents: Extents) -> int | None:
    devices = set(extents.regions.device[extents.row].tolist())
    if len(devices) > 1 or (device := int(devices.pop())) == HOST:
        return None
    return device if driver.owns(device, int(extents.runs[0, 0])) else None


@contextmanager
def open_gpu_window(
    memory: Memory, selection: Selection, pools: device_buffers.DevicePools
) -> Iterator[Window | None]:
    """`None` unless all of it is on one NVIDIA GPU. Raises `CannotShare`."""
    extents = memory.placement.extents(selection)
    if (gpu := _gpu_of(extents)) is None:
        yield None
        return
    with pools.on(gpu).borrow(pinned=False) as buffer:
        every = np.arange(len(extents.runs), dtype=np.int64)
        yield _GpuWindow(memory, extents, every, buffer, buffer.nbytes)


@contextmanager
def open_window(
    memory: Memory,
    part: Selection | Extents,
    pool: BufferPool,
    *,
    reach_devices: bool = False,
    portion_bytes: int = 0,
    to_digest: bool = False,
) -> Iterator[Window]:
    """A window on at most `pool.slot_bytes`. With `reach_devices`, runs may be device memory.

    Pass `to_digest` where this process will gather it and read its runs, and not just the kernel.
    """
    extents = part if isinstance(part, Extents) else memory.placement.extents(part)
    if to_digest and memory.is_mapped:
        with pool.borrow(pinned=False) as buffer:
            every = np.arange(len(extents.runs), dtype=np.int64)
            yield _CarefulWindow(memory, extents, every, buffer, pool.slot_bytes)
        return
    regions, staged, pinned = extents.regions, _NONE, False
    if not regions.plain:
        on_device = regions.device[extents.row] != HOST
        staged = np.flatnonzero(
            ~regions.contiguous[extents.row] | (on_device & (not reach_devices))
        )
        pinned = bool(on_device[staged].any())
    if len(staged):
        with pool.borrow(pinned, portion_bytes) as buffer:
            yield Window(memory, extents, staged, buffer, pool.slot_bytes)
    else:
        yield Window(memory, extents, staged, None, pool.slot_bytes)


def digest_blocks(
    memory: Memory, kind: str, pool: BufferPool, blocks: Ints | None = None
) -> Digests:
    """Digest some blocks, or all, as they are now."""
    lengths, regions = memory.manifest.blocks.length, memory.placement.regions
    numbers = np.arange(len(lengths), dtype=np.int64) if blocks is None else blocks
    digests, left = np.empty(len(numbers), dtype=np.uint64), np.arange(len(numbers), dtype=np.int64)
    if memory.has_kernel:
        # One launch takes less time than the Python around it, so batches would only slow it.
        runs = memory.placement.runs[numbers]
        left = _digest_by_kernel(memory.sole_device, kind, runs, left, digests)
        numbers = numbers[left]

    def digest(batch: slice) -> None:
        reach = kind == SUM64
        with open_window(
            memory, numbers[batch], pool, reach_devices=reach, to_digest=True
        ) as window:
            window.gather()
            digests[left[batch]] = window.digests(kind)

    lanes = min(usable_cores(), _MAX_DIGEST_THREADS)
    if memory.is_mapped or not regions.plain:
        lanes = min(lanes, pool.slots)
    run_lanes(batches(lengths[numbers], pool.slot_bytes), digest, lanes)
    return digests


def _digest_by_kernel(device: Any, kind: str, runs: Ints, places: Ints, digests: Digests) -> Ints:
    """Fills in the digests at those places that it can, and returns the others."""
    from weightwire.memory.device_digests import digest_in_place, kernel_takes

    takes = kernel_takes(device, kind, runs[places])
    if len(taken := places[takes]):
        digests[taken] = digest_in_place(device, kind, runs[taken])
    return places[~takes]
