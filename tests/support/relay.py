"""A TCP relay on loopback, so that a test can cut one client off from a server that runs on."""

import select
import socket
import threading
from contextlib import suppress

from tests.support.waiting import free_port


class Relay:
    def __init__(self, target_port):
        self.port, self._target = free_port(), ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._lock, self._open, self._is_cut = threading.Lock(), set(), False
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Ends every connection, and each new one, until `mend`."""
        with self._lock:
            self._is_cut = True
            for sock in self._open:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def hold(self):
        """Delays every byte until `mend`, and neither end is told."""
        self._flowing.clear()

    def mend(self):
        self._is_cut = False
        self._flowing.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()
        self._flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            other, waiting = {near: far, far: near}, select.poll()
            with self._lock:
                if self._is_cut:
                    return
                self._open.add(near)
            for sock in other:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                waiting.register(sock, select.POLLIN)
            while True:
                source = near if waiting.poll()[0][0] == near.fileno() else far
                if not (data := source.recv(1 << 20)):
                    return
                self._flowing.wait()
                other[source].sendall(data)
