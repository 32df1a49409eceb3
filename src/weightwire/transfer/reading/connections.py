"""A client's idle connections to holders, kept from one pull to the next."""

import resource
import sys
import threading
import time
from typing import NamedTuple

from weightwire.errors import InvalidInput
from weightwire.protocol.greeting import IDLE_SECONDS
from weightwire.transport.channel import Channel

_FILES = resource.RLIMIT_NOFILE
_MAX_KEPT = 4096
_OTHER_DESCRIPTORS = 256  # For the rest of the process.

Way = tuple[str, str, str]
"""A transport, an address, and the local socket, whose name is new for each process."""


class Connection(NamedTuple):
    channel: Channel
    nonce: bytes  # From the holder's greeting.
    latency: float


def make_room_for(sources: int) -> None:
    """A reader of many ranks has a socket to each, and the usual soft limit is 1,024 files."""
    soft, hard = _limits()
    if sources + _OTHER_DESCRIPTORS > hard and sources > hard // 4:
        raise InvalidInput(
            f"Reading from {sources:,} holders needs more open files than this process's limit of "
            f"{hard:,}: raise it with `ulimit -n`"
        )
    if soft < (wanted := min(4 * sources + _OTHER_DESCRIPTORS, hard)):
        resource.setrlimit(_FILES, (wanted, resource.getrlimit(_FILES)[1]))


def _limits() -> tuple[int, int]:
    soft, hard = (
        sys.maxsize if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(_FILES)
    )
    return soft, hard


class Connections:
    def __init__(self) -> None:
        self._room = _MAX_KEPT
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
            if self._count >= min(self._room, _limits()[0] // 4):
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
