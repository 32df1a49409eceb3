"""Storage as a source. Its first reader starts the chain of digests."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from weightwire import storage
from weightwire.errors import WeightwireError
from weightwire.layout.manifest import Manifest
from weightwire.layout.slices import Selection
from weightwire.memory.buffers import MAX_SLOT_BYTES
from weightwire.memory.digests import SUM64, Digests
from weightwire.memory.landing import Landing
from weightwire.memory.lanes import usable_cores
from weightwire.memory.regions import HOST
from weightwire.memory.window import Window
from weightwire.protocol.coordinator_pb2 import Name, Record
from weightwire.protocol.names import storage_content
from weightwire.protocol.peer_pb2 import Progress
from weightwire.storage.disk.direct import DirectReads
from weightwire.storage.reading.cells import Head
from weightwire.storage.reading.origin import Origin
from weightwire.storage.retrier import UNANSWERED_SECONDS, Retrier
from weightwire.transfer.node import Node
from weightwire.transfer.origins import gpu_direct
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)

_MIN_LANES = 4  # A cold disk needs several reads in flight, however few the cores.
_MAX_LANES = 16
_REMOTE_PIECE_BYTES = 8 << 20  # AWS advises ranges of 8 to 16 MB.


class StorageFailed(LinkError):
    """It has already been tried for as long as is allowed."""

    def __init__(self, cause: WeightwireError) -> None:
        super().__init__(str(cause), lasting=True)
        self.kind = type(cause)


@contextmanager
def as_link_error() -> Iterator[None]:
    try:
        yield
    except WeightwireError as error:
        raise StorageFailed(error) from None


class StorageSource:
    id = name = transport = "storage"
    progress = Progress()
    takes_long_pieces, gpu_piece_bytes = False, 0
    patching = None

    def __init__(self, node: Node, origin: Origin, digest_kind: str, timeout: float) -> None:
        self._arguments, self.stored = (node, origin, digest_kind, timeout), origin.open()
        self.address, self.manifest = origin.model, self.stored.manifest
        self.digest_kind = digest_kind
        self.latency = 0.0
        self.wanted_by_others = False
        self._gpu_direct: gpu_direct.GpuDirect | None = None
        if self.stored.remote:
            self.lanes = node.settings.storage_connections
            self.max_piece_bytes = self.portion_bytes = _REMOTE_PIECE_BYTES
        else:
            self.lanes = min(max(usable_cores(), _MIN_LANES), _MAX_LANES)
            self.max_piece_bytes, self.portion_bytes = MAX_SLOT_BYTES, 0
            if digest_kind == SUM64 and gpu_direct.is_expected():  # SUM64 is for a device.
                self._gpu_direct = gpu_direct.GpuDirect(self.stored, self.lanes)
        self.reaches_devices = self._gpu_direct is not None
        unanswered = None if self.stored.place.latency else UNANSWERED_SECONDS
        self._retrier = Retrier(timeout, node.settings.stall_timeout, unanswered)
        self._retrier.direct = DirectReads(node.serving_pool)
        self._cells, self._in_use = node.cells, ExitStack()
        self._in_use.enter_context(self._cells.in_use())
        self._head: Head | None = None

    @property
    def detours(self) -> list[str]:
        return [self._gpu_direct.failure] if self._gpu_direct and self._gpu_direct.failure else []

    def twin(self, source_id: str) -> "StorageSource":
        """The same storage, with a queue of its own, which keeps in step with other heads."""
        twin = StorageSource(*self._arguments)
        twin.id = source_id
        twin._head = twin._in_use.enter_context(self._cells.joined_by(twin, self.stored))
        return twin

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        writing()
        landing, keep = Landing(window, self.digest_kind), self.wanted_by_others
        with as_link_error(), self._in_turn(selection):
            if self._gpu_direct is not None and (window.devices != HOST).any():
                self._gpu_direct.read(selection, window)
            else:
                self.stored.read(
                    selection, window.runs, landing, self._retrier, self._cells, keep_all=keep
                )
        self.latency, self._retrier.unanswered = self.stored.place.latency, self._retrier.patience
        return landing.finish()

    def await_bytes(self, selection: Selection) -> None:
        """Files have all theirs."""

    def digests(self, selection: Selection, kind: str) -> Digests:
        with as_link_error():
            return self.stored.digests(selection, kind, self._retrier, self._cells)

    def abort(self) -> None:
        self._retrier.cancel()

    def close(self) -> None:
        self._in_use.close()
        if self._gpu_direct is not None:
            self._gpu_direct.close()

    @contextmanager
    def _in_turn(self, selection: Selection) -> Iterator[None]:
        while self._head is not None:
            span, overlaps = self.stored.span(selection), self.wanted_by_others
            with self._cells.turn(self._head, *span, overlaps=overlaps) as is_due:
                if is_due:
                    yield
                    return
            self._retrier.pause(0)
        yield


class PinnedOrigin:
    """A version's origin, for any thread. One that came by its name alone is found when needed."""

    def __init__(self, name: Name, origin: Origin | None, reach: storage.Reach) -> None:
        self._name, self._origin, self._reach = name, origin, reach
        self._lock = threading.Lock()

    def origin(self) -> Origin:
        with self._lock:
            self._origin = self._origin or storage.pin_again(self._name, self._reach)
            return self._origin

    @property
    def notes(self) -> list[str]:
        return [] if self._origin is None else self._origin.place.notes

    def rest(self) -> None:
        if self._origin is not None:
            self._origin.place.close()


def is_in_storage(record: Record) -> bool:
    return record.content == storage_content(record.name.version)


class StorageFallback:
    """A pull's way to its origin, if its version has one. Whoever loaded it first pinned it."""

    def __init__(self, node: Node, pinned: PinnedOrigin, timeout: float) -> None:
        self.headers_only = False
        self.catalog: Manifest | None = None
        self.source: StorageSource | None = None
        self.failures: list[str] = []
        self.refusal: type[WeightwireError] | None = None  # How its last read failed.
        self._node, self._pinned, self._timeout = node, pinned, timeout
        self._past_detours: list[str] = []

    @property
    def detours(self) -> list[str]:
        """Why its bytes came a slower way than they should."""
        return self._past_detours + (self.source.detours if self.source else [])

    def open(self, record: Record, digest_kind: str) -> bool:
        """Returns whether that gave anything new."""
        if self.source or self.failures or not is_in_storage(record):
            return False
        try:
            origin = self._pinned.origin()
        except WeightwireError as error:
            log.warning("%s. Only a peer can supply it.", error)
            self.failures.append(str(error))
            return False
        self.catalog = origin.open().manifest
        if not self.headers_only:
            self.source = StorageSource(self._node, origin, digest_kind, self._timeout)
        return True

    def close(self, error: LinkError | None) -> None:
        if self.source is not None:
            self._past_detours = self.detours
            self.source.close()
        self.source = None
        self.failures += [] if error is None else [str(error)]
        if isinstance(error, StorageFailed):
            self.refusal = error.kind
