"""A checkpoint as a source. Its first reader starts the chain of digests."""

from collections.abc import Callable, Iterable

import numpy as np

from weightwire.errors import Unavailable
from weightwire.layout.columns import Ints
from weightwire.layout.plan import Selection
from weightwire.memory.buffers import MAX_SLOT_BYTES
from weightwire.memory.digests import Digests, digest_runs
from weightwire.memory.landing import Landing
from weightwire.memory.lanes import usable_cores
from weightwire.memory.window import Window
from weightwire.protocol.peer_pb2 import Progress
from weightwire.storage.base import Origin
from weightwire.transport.channel import LinkError

_MIN_LANES = 4  # A cold disk needs several reads in flight, however few the cores.
_MAX_LANES = 16


class StorageSource:
    id = name = transport = "storage"
    latency = 0.0
    progress = Progress()
    reaches_devices = False
    max_piece_bytes = MAX_SLOT_BYTES

    def __init__(self, origin: Origin, digest_kind: str) -> None:
        self._checkpoint = origin.open()
        self.address = origin.model
        self.manifest = self.catalog = self._checkpoint.manifest
        self.digest_kind = digest_kind
        self.lanes = min(max(usable_cores(), _MIN_LANES), _MAX_LANES)

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        writing()
        landing = Landing(window, self.digest_kind)
        self._read(selection, window.runs, landing)
        return landing.finish()

    def digests(self, selection: Selection) -> Digests:
        lengths = self._checkpoint.lengths(selection)
        scratch = np.empty(lengths.sum(), dtype=np.uint8)
        runs = np.column_stack((scratch.ctypes.data + np.cumsum(lengths) - lengths, lengths))
        self._read(selection, runs, [slice(0, len(runs))])
        return digest_runs(self.digest_kind, runs)

    def abort(self) -> None:
        """A read of one piece of a file ends by itself."""

    def close(self) -> None:
        """Each read opens and closes its own file."""

    def _read(self, selection: Selection, runs: Ints, parts: Iterable[slice]) -> None:
        try:
            self._checkpoint.read(selection, runs, parts)
        except Unavailable as error:
            raise LinkError(str(error), lasting=True) from None
