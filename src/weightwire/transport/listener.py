"""Listening sockets, and a thread for each connection to them.

A connection is a *stranger* until whoever answers it marks its channel as known. Strangers have
room and time of their own, so however many stay silent, a reader still gets in.
"""

import errno
import logging
import resource
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from weightwire.protocol.strangers import Strangers
from weightwire.transport.channel import Channel, close_in_children
from weightwire.transport.tcp import tcp_channel

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048
MAX_STRANGERS = 512
STRANGER_PATIENCES = 3  # In all: for TLS, for a grant that is on its way, and for the proof.
_LEAST_STRANGER_SECONDS = 3.0


class Listener:
    def __init__(
        self,
        sockets: Sequence[socket.socket],
        answer: Callable[[Channel], None],
        patience: float,
        wrap_tcp: Callable[[socket.socket, float], Channel] = tcp_channel,
    ) -> None:
        self._listeners, self._answer, self._patience = sockets, answer, patience
        self._wrap_tcp = wrap_tcp
        self._stop, self._stopped = map(close_in_children, socket.socketpair())
        for listener in self._listeners:
            close_in_children(listener).setblocking(False)
        self._channels: set[Channel] = set()
        seconds = max(STRANGER_PATIENCES * patience, _LEAST_STRANGER_SECONDS)
        self._strangers = Strangers(_room_for_strangers(), seconds, _evict)
        self._thread = threading.Thread(target=self._accept, name="weightwire-accept", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.send(b"!")
        self._thread.join()
        for sock in (*self._listeners, self._stop, self._stopped):
            sock.close()
        for channel in self._channels.copy():
            self._end(channel)

    def _end(self, channel: Channel) -> None:
        channel.abort()

    def _accept(self) -> None:
        with selectors.PollSelector() as selector:
            for sock in (self._stopped, *self._listeners):
                selector.register(sock, selectors.EVENT_READ, sock)
            while True:
                for key, _ in selector.select(self._strangers.evict_the_late()):
                    if key.data is self._stopped:
                        return
                    try:
                        self._start_session(*key.data.accept())
                    except (BlockingIOError, ConnectionError):
                        continue  # The reader gave up first.
                    except (OSError, RuntimeError) as error:  # Out of descriptors or threads.
                        self._make_room(error)

    def _make_room(self, error: OSError | RuntimeError) -> None:
        is_full = isinstance(error, RuntimeError) or error.errno == errno.EMFILE
        if is_full and self._strangers.evict_one():
            time.sleep(0.001)  # For its thread to end.
        else:
            log.warning("Cannot accept a reader: %s", error)
            time.sleep(0.5)

    def _start_session(self, sock: socket.socket, address: tuple[str, ...] | str) -> None:
        if len(self._channels) - len(self._strangers) >= MAX_CONNECTIONS:
            sock.close()  # The reader backs off, or goes to another holder.
            return
        host = address[0] if isinstance(address, tuple) else ""
        self._strangers.enter(close_in_children(sock), host)
        try:
            threading.Thread(
                target=self._serve, args=(sock,), name="weightwire-serve", daemon=True
            ).start()
        except RuntimeError:
            self._strangers.leave(sock)
            sock.close()
            raise

    def _serve(self, sock: socket.socket) -> None:
        with sock:
            try:
                self._talk(sock)
            finally:
                self._strangers.leave(sock)

    def _talk(self, sock: socket.socket) -> None:
        wrap = Channel if sock.family == socket.AF_UNIX else self._wrap_tcp
        try:
            channel = wrap(sock, self._patience)
        except OSError:
            return  # The reader has already hung up.
        channel.mark_known = lambda: self._strangers.leave(sock)
        self._channels.add(channel)
        try:
            self._answer(channel)
        finally:
            self._channels.remove(channel)


def _evict(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _room_for_strangers() -> int:
    """They must not take the descriptors that the rest of the process needs."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_STRANGERS if files == resource.RLIM_INFINITY else min(MAX_STRANGERS, files // 4)
