"""Peers and servers that say given bytes, over socket pairs. No host is dialled."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock


def dumped(value: object) -> bytes:
    return json.dumps(value).encode()


def framed(message: bytes, width: int = 4) -> bytes:
    return len(message).to_bytes(width, "little") + message


class _LikeTcp(socket.socket):
    def setsockopt(self, level, *option):
        if level == socket.SOL_SOCKET:
            super().setsockopt(level, *option)

    def getsockname(self):
        return "127.0.0.1", 1

    getpeername = getsockname


@contextmanager
def saying(data: bytes) -> Iterator[tuple[socket.socket, socket.socket]]:
    """Our end of a socket pair, and the other, which has said this and will say no more."""
    one, theirs = socket.socketpair()
    with _LikeTcp(fileno=one.detach()) as ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield ours, theirs


@contextmanager
def answering(*replies: bytes) -> Iterator[None]:
    """Each connection that is dialled gets the next reply, from a socket pair and not a host."""
    left, pairs = list(replies), []

    def dial(*_, **__):
        pairs.append(pair := saying(left.pop(0) if left else b""))
        return pair.__enter__()[0]

    try:
        with mock.patch("socket.create_connection", dial):
            yield
    finally:
        for pair in pairs:
            pair.__exit__(None, None, None)


def http_reply(head: bytes, body: bytes) -> bytes:
    """Its length is right, unless the head gives one of its own."""
    return head + b"\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body
