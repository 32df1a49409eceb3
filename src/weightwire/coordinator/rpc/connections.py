"""Keeps room on the coordinator's port for those who have a token.

At its limit gRPC turns every newcomer away, and it has no way to end a connection. So when the port
is nearly full, this asks the kernel for its connections, and shuts down those of *strangers*: who
have made no call that was admitted. The hosts with the most lose their oldest.
"""

import logging
import os
import socket
import struct
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple
from urllib.parse import unquote

from weightwire.addresses import Address, is_wildcard

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_FILES = "/proc/self/fd"
_LISTENING = "0A"


class _Connection(NamedTuple):
    peer: Address
    inode: int


class ConnectionTrimmer:
    """`also` is called at each look."""

    def __init__(self, bound: Address, room: int, also: Callable[[], None]) -> None:
        self._bound, self._room, self._also = bound, room, also
        self._known: set[str] = set()
        self._has_warned, self._closed = False, threading.Event()
        self._thread = threading.Thread(
            target=self._watch, name="weightwire-connections", daemon=True
        )
        self._thread.start()

    def vouch_for(self, peer: str) -> None:
        """`peer` is as gRPC gives it."""
        self._known.add(peer)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            self._also()
            try:
                # Linux 6.2 and later give the count as the folder's size.
                files = os.stat(_FILES).st_size or len(os.listdir(_FILES))
                if files > self._room * 3 // 4 or len(self._known) > 2 * self._room:
                    self._thin_out()
            except OSError as error:  # gRPC's own limits still hold.
                log.debug("Cannot look at the port's connections: %s", error)

    def _thin_out(self) -> None:
        known = {_parse_peer(peer): peer for peer in self._known.copy()}
        # Inodes are handed out in rising order, near enough.
        here = sorted(_connections_to(self._bound), key=lambda connection: connection.inode)
        self._known -= {known[peer] for peer in known.keys() - {each.peer for each in here}}
        strangers = [each for each in here if each.peer not in known]
        kept = max(self._room - len(here) + len(strangers), 0) // 2
        newer: Counter[str] = Counter()
        ranks = {}
        for stranger in reversed(strangers):
            ranks[stranger] = newer[stranger.peer.host]
            newer[stranger.peer.host] += 1
        if surplus := sorted(ranks, key=ranks.__getitem__)[kept:]:
            log.log(
                logging.DEBUG if self._has_warned else logging.WARNING,
                "The port is nearly full: ending %d connections that made no call, most from %s.",
                len(surplus),
                surplus[-1].peer.host,
            )
            self._has_warned = True
            _shut_down({stranger.inode for stranger in surplus})


def _connections_to(bound: Address) -> Iterator[_Connection]:
    port, ip = f":{bound.port:04X}", None if is_wildcard(bound.host) else _plain(bound.host)
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/self/net/{table}") as lines:
            for fields in map(str.split, lines):
                # One that has yet to be accepted, or has been closed, has no inode.
                is_open = fields[1].endswith(port) and fields[3] != _LISTENING and fields[9] != "0"
                if is_open and ip in (None, _parse_hex(fields[1]).host):
                    yield _Connection(_parse_hex(fields[2]), int(fields[9]))


def _shut_down(inodes: set[int]) -> None:
    def is_meant(fd: int) -> bool:
        kind, _, inode = os.readlink(f"{_FILES}/{fd}").partition(":[")
        return kind == "socket" and int(inode[:-1]) in inodes

    for fd in map(int, os.listdir(_FILES)):
        with suppress(OSError):
            if is_meant(fd):
                copy = os.dup(fd)  # gRPC may close its own meanwhile, and the number be used again.
                if not is_meant(copy):
                    os.close(copy)
                    continue
                with socket.socket(fileno=copy) as sock:
                    sock.shutdown(socket.SHUT_RDWR)


def _parse_hex(text: str) -> Address:
    ip, port = text.split(":")
    words = (struct.pack("=I", int(ip[at : at + 8], 16)) for at in range(0, len(ip), 8))
    return Address(_plain(b"".join(words)), int(port, 16))


def _parse_peer(peer: str) -> Address:
    ip, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return Address(_plain(ip.strip("[]")), int(port)) if port.isdigit() else Address("", 0)


def _plain(given: str | bytes) -> str:
    ip = ip_address(given.partition("%")[0] if isinstance(given, str) else given)
    return str((ip.ipv4_mapped if isinstance(ip, IPv6Address) else None) or ip)
