"""`Memory`: the shards of a manifest, where they lie, and what keeps them alive."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import xxhash

from weightwire.layout.columns import Ints, dense_strides, distinct, ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.slices import Selection, Slices
from weightwire.memory.digests import SUM64, XXH3
from weightwire.memory.host import array_at
from weightwire.memory.mapped import MappedFile
from weightwire.memory.overlap import Footprint
from weightwire.memory.regions import HOST, Regions, address_column


class Extents(NamedTuple):
    """Stretches of regions, none longer than a block."""

    regions: Regions
    row: Ints
    start: Ints  # In bytes, counted in row-major order.
    runs: Ints  # (address, length). The address holds only where the row is contiguous.
    shard: Ints  # The manifest's row.

    def take(self, which: Ints | slice) -> "Extents":
        return Extents(self.regions, *(column[which] for column in self[1:]))


@dataclass(frozen=True, eq=False)
class Placement:
    """All that follows from addresses and shapes alone. It is reused while they stay the same."""

    manifest: Manifest
    regions: Regions

    @classmethod
    def dense(cls, manifest: Manifest, address: Ints, owner: Ints) -> "Placement":
        """Each shard contiguous, on the host."""
        shape, itemsize, host = manifest.shape, manifest.itemsize, np.full_like(address, HOST)
        strides = dense_strides(shape, itemsize)
        return cls(manifest, Regions(address, shape, strides, itemsize, host, owner))

    @cached_property
    def key(self) -> bytes:
        """Equal for the same names in the same places."""
        where = (self.regions.address, self.regions.strides, self.regions.device)
        return xxhash.xxh3_128_digest(self.manifest.digest + np.column_stack(where).tobytes())

    @cached_property
    def runs(self) -> Ints:
        blocks = self.manifest.blocks
        return np.column_stack((self.regions.address[blocks.row] + blocks.start, blocks.length))

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.regions, np.flatnonzero(self.manifest.own_bytes))

    @cached_property
    def tangled_rows(self) -> Ints:
        return self.footprint.tangled_rows()

    @cached_property
    def device_rows(self) -> Ints:
        return np.flatnonzero((self.regions.device != HOST) & (self.manifest.own_bytes > 0))

    @cached_property
    def one_owner_per_device(self) -> list[int]:
        _, firsts = np.unique(self.regions.device[self.device_rows], return_index=True)
        return list(self.regions.owner[self.device_rows[firsts]].tolist())

    @cached_property
    def devices(self) -> tuple[int, ...]:
        return tuple(distinct(self.regions.device[self.device_rows]).tolist())

    @cached_property
    def digest_kind(self) -> str:
        """The kind that is cheaper where most of the bytes are."""
        on_device = int(self.manifest.own_bytes[self.device_rows].sum())
        return SUM64 if 2 * on_device > self.manifest.nbytes else XXH3

    def warm(self) -> None:
        """Build the tables that serving needs now, for a busy GIL would make that slow later."""
        _ = self.runs, self.regions.plain, self.digest_kind, self.manifest.digest

    def extents(self, selection: Selection) -> Extents:
        if isinstance(selection, Slices):
            # Neighbours in one box share a region, so that one copy can pack them all.
            row, offset, shape = selection[:3]
            opens = np.ones(len(row), dtype=bool)
            opens[1:] = row[1:] != row[:-1]
            opens[1:] |= ((offset[1:] != offset[:-1]) | (shape[1:] != shape[:-1])).any(axis=1)
            cut, rows = self.regions.cut(selection.take(opens)), np.cumsum(opens) - 1
            itemsize = cut.itemsize[rows]
            start = selection.start * itemsize
            runs = np.column_stack((cut.address[rows] + start, selection.length * itemsize))
            return Extents(cut, rows, start, runs, row)
        blocks = self.manifest.blocks
        rows = blocks.row[selection]
        return Extents(self.regions, rows, blocks.start[selection], self.runs[selection], rows)


@dataclass(frozen=True, eq=False)
class Memory:
    placement: Placement
    owners: Sequence[Any]  # All torch storages, all numpy arrays, or all mapped files.

    @property
    def manifest(self) -> Manifest:
        return self.placement.manifest

    @property
    def is_mapped(self) -> bool:
        return len(self.owners) > 0 and isinstance(self.owners[0], MappedFile)

    @cached_property
    def is_reachable(self) -> bool:
        """Whether NIXL can use all its addresses. Another vendor's GPU needs host buffers."""
        if not (owners := self.placement.one_owner_per_device):
            return True
        from weightwire.memory import accelerator

        return accelerator.is_nvidia() or not accelerator.is_gpu(self.owners[owners[0]].device)

    @cached_property
    def sole_device(self) -> Any:
        """The torch device that has all its bytes, unless that is the host."""
        placement = self.placement
        has_all = len(placement.device_rows) == np.count_nonzero(self.manifest.own_bytes)
        if len(placement.devices) != 1 or not has_all:
            return None
        return self.owners[placement.one_owner_per_device[0]].device

    @cached_property
    def has_kernel(self) -> bool:
        """Whether it is all contiguous, on one GPU that can make either kind of digest."""
        if self.sole_device is None or not self.placement.regions.all_contiguous:
            return False
        from weightwire.memory.device_digests import has_kernel

        return has_kernel(self.sole_device)

    def overlaps(self, other: "Memory") -> bool:
        return self.placement.footprint.touches(other.placement.footprint)

    def still_allocated(self, rows: Ints) -> bool:
        """False once a storage was resized, which frees memory however many references it has."""
        regions = self.placement.regions
        if isinstance(self.owners[0], np.ndarray):
            return True
        rows = distinct(rows)
        owners = list(map(self.owners.__getitem__, regions.owner[rows].tolist()))
        if self.is_mapped:
            return all(owner.is_intact() for owner in set(owners))
        first = address_column(map(methodcaller("data_ptr"), owners))
        size = ints(list(map(methodcaller("nbytes"), owners)))
        return bool(((first <= regions.address[rows]) & (regions.end[rows] <= first + size)).all())

    def wait_for_devices(self) -> None:
        """Let the caller's queued kernels finish with this memory before it is read or written."""
        if owners := self.placement.one_owner_per_device:
            from weightwire.memory.device import wait_for_callers

            wait_for_callers(self.owners[index].device for index in owners)

    def copy_row(self, row: int, source: "Memory", source_row: int) -> None:
        """Fill one row from a row of the same shape and dtype."""
        ends = ((self, row), (source, source_row))
        if all(memory.placement.regions.device[at] == HOST for memory, at in ends):
            target, values = (array_at(*memory.placement.regions.view(at)) for memory, at in ends)
            np.copyto(target, values)
            return
        from weightwire.memory import device

        def tensor(memory: Memory, at: int) -> Any:
            regions = memory.placement.regions
            if regions.device[at] == HOST:
                return device.on_host(*regions.view(at))
            return device.on_device(memory.owners[regions.owner[at]], regions.view(at))

        device.copy_whole(tensor(self, row), tensor(source, source_row))
