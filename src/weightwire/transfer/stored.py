"""A checkpoint as a source. Its first reader starts the chain of digests."""

import logging
from collections.abc import Callable, Iterable

import numpy as np

from weightwire import storage
from weightwire.errors import Unavailable, WeightwireError
from weightwire.layout.columns import Ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.slices import Selection
from weightwire.memory.buffers import MAX_SLOT_BYTES
from weightwire.memory.digests import Digests, digest_runs
from weightwire.memory.landing import Landing
from weightwire.memory.lanes import usable_cores
from weightwire.memory.window import Window
from weightwire.protocol.coordinator_pb2 import Record
from weightwire.protocol.names import storage_content
from weightwire.protocol.peer_pb2 import Progress
from weightwire.storage.base import Origin
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)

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
        self.manifest = self._checkpoint.manifest
        self.digest_kind = digest_kind
        self.lanes = min(max(usable_cores(), _MIN_LANES), _MAX_LANES)

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        writing()
        landing = Landing(window, self.digest_kind)
        self._read(selection, window.runs, landing)
        return landing.finish()

    def await_bytes(self, selection: Selection) -> None:
        """Files have all theirs."""

    def digests(self, selection: Selection, kind: str) -> Digests:
        lengths = self._checkpoint.lengths(selection)
        scratch = np.empty(lengths.sum(), dtype=np.uint8)
        runs = np.column_stack((scratch.ctypes.data + np.cumsum(lengths) - lengths, lengths))
        self._read(selection, runs, [slice(0, len(runs))])
        return digest_runs(kind, runs)

    def abort(self) -> None:
        """A read of one piece of a file ends by itself."""

    def close(self) -> None:
        """Each read opens and closes its own file."""

    def _read(self, selection: Selection, runs: Ints, parts: Iterable[slice]) -> None:
        try:
            self._checkpoint.read(selection, runs, parts)
        except Unavailable as error:
            raise LinkError(str(error), lasting=True) from None


class LastResort:
    """A pull's way to its checkpoint, if its version is one. Whoever loaded it first pinned it."""

    def __init__(self, origin: Origin | None, timeout: float) -> None:
        self.headers_only = False
        self.catalog: Manifest | None = None
        self.source: StorageSource | None = None
        self.failures: list[str] = []
        self._origin, self._timeout = origin, timeout

    def open(self, record: Record, digest_kind: str) -> bool:
        """Returns whether that gave anything new."""
        name = record.name
        if self.source or self.failures or record.content != storage_content(name.version):
            return False
        try:
            self._origin = self._origin or storage.pin_again(
                name.model, name.version, self._timeout
            )
        except WeightwireError as error:
            log.warning("%s. Only a peer can supply it.", error)
            self.failures.append(str(error))
            return False
        if self.headers_only:
            self.catalog = self._origin.catalog()
        else:
            self.source = StorageSource(self._origin, digest_kind)
            self.catalog = self.source.manifest
        return True

    def close(self, error: LinkError | None) -> None:
        self.source = None
        self.failures += [] if error is None else [str(error)]
