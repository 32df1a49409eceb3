"""What a client remembers of its last pulls. It only guides, apart from the digests."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cachetools import LRUCache

from weightwire.fabric.delta_cost import LinkRate
from weightwire.layout.manifest import Manifest
from weightwire.memory.digests import Digests
from weightwire.protocol.coordinator_pb2 import Name


class LastPull(NamedTuple):
    version: str
    content: str
    was_far: bool  # It came over a link on which a delta pays.
    manifest: Manifest
    kind: str
    digests: Digests | None  # Of the destination, if it made them.


class History:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pulls: LRUCache[tuple[str, str, bytes], LastPull] = LRUCache(32)
        self._rates: LRUCache[str, LinkRate] = LRUCache(4096)

    def last_pull(self, name: Name, manifest: Manifest) -> LastPull | None:
        with self._lock:
            return self._pulls.get((name.model, name.variant, manifest.digest))

    def note_pull(self, name: Name, pull: LastPull) -> None:
        with self._lock:
            self._pulls[name.model, name.variant, pull.manifest.digest] = pull

    def rate_from(self, address: str) -> float:
        with self._lock:
            return self._rates.get(address, LinkRate()).value

    @contextmanager
    def timing(self, address: str, nbytes: int) -> Iterator[None]:
        """Around a read of whole blocks."""
        arrived = 0
        with self._lock:
            (rate := self._rates.setdefault(address, LinkRate())).begin(time.monotonic())
        try:
            yield
            arrived = nbytes
        finally:
            with self._lock:
                rate.end(arrived, time.monotonic())
