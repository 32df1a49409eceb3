"""Listening sockets, and a thread for each connection to them."""

import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence

from weightwire.transport.channel import Channel, close_in_children
from weightwire.transport.tcp import tcp_channel

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048


class Listener:
    def __init__(
        self, sockets: Sequence[socket.socket], answer: Callable[[Channel], None], patience: float
    ) -> None:
        self._listeners, self._answer, self._patience = sockets, answer, patience
        self._stop, self._stopped = map(close_in_children, socket.socketpair())
        for listener in self._listeners:
            close_in_children(listener).setblocking(False)
        self._channels: set[Channel] = set()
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
                for key, _ in selector.select():
                    if key.data is self._stopped:
                        return
                    try:
                        self._start_session(key.data.accept()[0])
                    except (BlockingIOError, ConnectionError):
                        continue  # The reader gave up first.
                    except (OSError, RuntimeError) as error:  # Out of descriptors or threads.
                        log.warning("Cannot accept a reader: %s", error)
                        time.sleep(0.5)

    def _start_session(self, sock: socket.socket) -> None:
        if len(self._channels) >= MAX_CONNECTIONS:
            sock.close()  # The reader backs off, or goes to another holder.
            return
        threading.Thread(
            target=self._serve, args=(sock,), name="weightwire-serve", daemon=True
        ).start()

    def _serve(self, sock: socket.socket) -> None:
        with sock:
            wrap = Channel if sock.family == socket.AF_UNIX else tcp_channel
            try:
                channel = wrap(sock, self._patience)
            except OSError:
                return  # The reader has already hung up.
            self._channels.add(channel)
            try:
                self._answer(channel)
            finally:
                self._channels.remove(channel)
