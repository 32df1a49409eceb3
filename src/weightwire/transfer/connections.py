"""A client's idle connections to holders, kept from one pull to the next."""

import resource
import threading
import time
from typing import NamedTuple

from weightwire.protocol.greeting import IDLE_SECONDS
from weightwire.transport.channel import Channel

_MAX_KEPT = 2048

Way = tuple[str, str, str]
"""A transport, an address, and the local socket, whose name is new for each process."""


class Connection(NamedTuple):
    channel: Channel
    nonce: bytes  # From the holder's greeting.
    latency: float


class Connections:
    def __init__(self) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._room = min(descriptors // 4, _MAX_KEPT) if descriptors > 0 else _MAX_KEPT
        self._lock = threading.Lock()
        self._kept: dict[Way, list[tuple[Connection, float]]] = {}
        self._count = 0

    def take(self, way: Way) -> Connection | None:
        with self._lock:
            if not self._kept.get(way):
                return None
            self._count -= 1
            return self._kept[way].pop()[0]

    def keep(self, way: Way, connection: Connection) -> None:
        with self._lock:
            if self._count >= self._room:
                return connection.channel.close()
            self._count += 1
            self._kept.setdefault(way, []).append((connection, time.monotonic()))

    def forget(self, way: Way) -> None:
        while (connection := self.take(way)) is not None:
            connection.channel.close()

    def sweep(self) -> None:
        """Close those whose holder has gone, or soon gives up on them."""
        with self._lock:
            oldest = time.monotonic() - IDLE_SECONDS
            for way, kept in list(self._kept.items()):
                for entry in [e for e in kept if e[1] < oldest or e[0].channel.has_news()]:
                    kept.remove(entry)
                    entry[0].channel.close()
                    self._count -= 1
                if not kept:
                    del self._kept[way]

    def close(self) -> None:
        with self._lock:
            self._room, ways = 0, list(self._kept)
        for way in ways:
            self.forget(way)
