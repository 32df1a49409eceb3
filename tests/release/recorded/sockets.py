"""Listening in on this process's connections, and standing in for the other end of one."""

import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest import mock


@contextmanager
def tapped():
    """Yields a list of conversations. Each is a list of ["dialler" or "listener", bytes in hex]."""
    conversations, connect = [], socket.socket.connect

    def through_a_tap(sock, address):
        if sock.type != socket.SOCK_STREAM:
            return connect(sock, address)
        with socket.socket(sock.family) as listener, socket.socket(sock.family) as far:
            connect(far, address)
            listener.bind("" if sock.family == socket.AF_UNIX else ("127.0.0.1", 0))
            listener.listen()
            connect(sock, listener.getsockname())
            conversations.append(turns := [])
            ends = listener.accept()[0], far.dup(), turns
        threading.Thread(target=_carry, args=ends, daemon=True).start()

    with mock.patch.object(socket.socket, "connect", through_a_tap):
        yield conversations


def _carry(near, far, turns):
    with near, far, suppress(OSError):
        while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
            who, other = ("dialler", far) if source is near else ("listener", near)
            if not turns or turns[-1][0] != who:
                turns.append([who, ""])
            turns[-1][1] += data.hex()
            other.sendall(data)


def said_by(who, conversation):
    return b"".join(bytes.fromhex(data) for speaker, data in conversation if speaker == who)


@contextmanager
def answering(listener, answer):
    """Calls `answer(sock, stream)` for each connection, and at the end raises what any raised."""

    def serve(sock):
        sock.settimeout(30)
        with sock, sock.makefile("rb") as stream, suppress(ConnectionError):
            answer(sock, stream)

    def accept():
        with suppress(OSError):
            while True:
                served.append(pool.submit(serve, listener.accept()[0]))

    served = []
    with listener, ThreadPoolExecutor(32) as pool:
        accepting = pool.submit(accept)
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            accepting.result()
            for each in served:
                each.result()
