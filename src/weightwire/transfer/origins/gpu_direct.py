"""GPUDirect Storage: which pieces of a load go from a local file straight into a GPU.

Any other piece raises `OutOfReach`, and comes again with its runs in a pinned buffer.
"""

import logging

import numpy as np

from weightwire.layout.columns import Ints, distinct
from weightwire.layout.slices import Selection
from weightwire.memory.window import Window
from weightwire.storage.disk import cufile
from weightwire.storage.disk.direct import is_cached
from weightwire.storage.reading.stored import Stored
from weightwire.transfer.reading.source import OutOfReach
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl_files import FileReader

log = logging.getLogger(__name__)

_LEAST_MEAN_BYTES = 256 << 10  # Each run costs a registration and a request to the disk.


def is_expected() -> bool:
    """For a destination on a GPU, whose owner has therefore imported torch."""
    from weightwire.memory import accelerator

    return cufile.is_expected() and accelerator.is_nvidia()


class GpuDirect:
    """One pull's. Several threads use it at once, and it is not tried again after a failure."""

    def __init__(self, stored: Stored, lanes: int) -> None:
        self.failure = ""
        self._stored, self._reader = stored, FileReader(lanes)

    def read(self, selection: Selection, window: Window) -> None:
        """For a window with some run in device memory."""
        stored, devices = self._stored, window.devices
        regions, rows, _, _, shards = extents = stored.placement.extents(selection)
        if self.failure or (devices != devices[0]).any() or not regions.contiguous[rows].all():
            raise OutOfReach
        shards, positions, runs = _joined(shards, stored.positions(extents), window.runs)
        if runs[:, 1].mean() < _LEAST_MEAN_BYTES:
            raise OutOfReach
        files = stored.file[shards]
        for file in distinct(files).tolist():
            if (opened := stored.place.opened(stored.files[file])) is None:
                raise OutOfReach
            with opened as fd:
                self._read(fd, positions[files == file], runs[files == file], int(devices[0]))

    def close(self) -> None:
        self._reader.close()

    def _read(self, fd: int, positions: Ints, runs: Ints, device: int) -> None:
        start, length = int(positions[0]), int(runs[0, 1])
        cached = is_cached(fd, start, start + length)
        try:
            if cached or (cached is None and cufile.is_in_memory(fd)):
                raise OutOfReach  # Memory is faster than any disk.
            self._reader.start()
            cufile.prepare(fd)
            self._reader.read(fd, positions, runs, device)
        except (cufile.NotDirect, LinkError, OSError) as error:
            # If it is the file that is at fault, the read that follows says so.
            if not self.failure:
                self.failure = f"GPUDirect Storage was passed over: {error}"
                log.warning("%s. Reading through pinned buffers.", self.failure)
            raise OutOfReach from None


def _joined(shards: Ints, positions: Ints, runs: Ints) -> tuple[Ints, Ints, Ints]:
    """Neighbours in file and memory, but of one tensor: the next may be another allocation."""
    addresses, lengths = runs.T
    opens = np.ones(len(runs), dtype=bool)
    opens[1:] = (np.diff(positions) != lengths[:-1]) | (np.diff(addresses) != lengths[:-1])
    opens[1:] |= np.diff(shards) != 0
    heads = np.flatnonzero(opens)
    joined = np.column_stack((addresses[heads], np.add.reduceat(lengths, heads)))
    return shards[heads], positions[heads], joined
