"""A connection between a reader and a holder: framed messages, and raw runs of bytes.

The socket blocks, with kernel timeouts. Python's `settimeout` would make it non-blocking, and then
every socketful needs the GIL, which costs 5 ms in a process whose main thread is busy.
"""

import contextlib
import os
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import xxhash
from google.protobuf.message import DecodeError, Message

from weightwire.layout.columns import Ints
from weightwire.memory import syscalls

_LENGTH = struct.Struct("<I")
_CHECKSUM_BYTES = 8
_RUN = struct.Struct("qq")
_PROGRESS_BYTES = 16 << 10  # Less than this counts as silence, so that a trickle cannot hold us.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_M = TypeVar("_M", bound=Message)

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class LinkError(Exception):
    """One way to a source failed. The text reads on from the source's name."""

    def __init__(self, message: str, *, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting  # Trying the same way again will not help.


class Silence:
    """How long a transfer has gone without real progress."""

    def __init__(self, patience: float, done: int = 0) -> None:
        self._patience, self._heard, self._done = patience, time.monotonic(), done

    def check(self, done: int) -> None:
        if done - self._done >= _PROGRESS_BYTES:
            self._heard, self._done = time.monotonic(), done
        elif time.monotonic() - self._heard >= self._patience:
            raise LinkError(f"it was silent for {self._patience:.3g} s")


def frame(body: bytes) -> bytes:
    """Digests do not protect a request: with a damaged offset it gets other bytes, and theirs."""
    return _LENGTH.pack(len(body)) + body + _checksum(body)


def _checksum(body: bytes) -> bytes:
    return xxhash.xxh3_64_digest(body) if body else b""


def close_in_children(sock: socket.socket) -> socket.socket:
    """A forked child's copy would keep a port taken, and hide our death from the peer."""
    _sockets.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


class Channel:
    """Used by one thread at a time, except that any thread may `abort` it."""

    is_encrypted = False

    def __init__(self, sock: socket.socket, patience: float) -> None:
        self.socket = close_in_children(sock)
        self.aborted = False
        self.mark_known: Callable[[], None] = lambda: None  # Tells a listener of a good proof.
        sock.settimeout(None)
        self.set_patience(patience)

    def set_patience(self, patience: float) -> None:
        self.patience = patience
        micros = max(int(min(patience / 4, 0.5) * 1e6), 1000)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, micros))

    def send(self, message: Message, payload: Ints | None = None) -> None:
        self.send_bytes(frame(message.SerializeToString()), payload)

    def send_bytes(self, data: bytes, payload: Ints | None = None) -> None:
        if payload is None:
            self._move(lambda at: self.socket.send(data[at:], _NO_SIGPIPE), len(data))
            return
        # One call for both, joined as bytes: numpy would release the GIL to concatenate.
        head = _RUN.pack(np.frombuffer(data, np.uint8).ctypes.data, len(data))
        self.send_runs(np.frombuffer(head + payload.tobytes(), np.int64).reshape(-1, 2))

    def send_runs(self, runs: Ints) -> None:
        self._move_runs(syscalls.send, runs)

    def receive(self, kind: type[_M], max_bytes: int, patience: float | None = None) -> _M:
        (length,) = _LENGTH.unpack(self.receive_bytes(_LENGTH.size, patience))
        if length > max_bytes:
            raise LinkError(f"it sent a message of {length:,} bytes, which is over the limit")
        view = np.empty(length and length + _CHECKSUM_BYTES, dtype=np.uint8).data
        self._fill(view, None)
        if _checksum(body := view[:length].tobytes()) != view[length:]:
            raise LinkError("a message from it was damaged on the way: suspect the network")
        try:
            return kind.FromString(body)
        except DecodeError:
            raise LinkError("it sent a message that cannot be read") from None

    def receive_bytes(self, count: int, patience: float | None = None) -> bytes:
        view = np.empty(count, dtype=np.uint8).data  # Untouched until bytes arrive.
        self._fill(view, patience)
        return view.tobytes()

    def receive_into(self, runs: Ints) -> None:
        self._move_runs(syscalls.receive, runs)

    def has_news(self, seconds: float = 0) -> bool:
        """Whether bytes or the end arrive in that time. Unlike a receive, it sleeps throughout."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def has_ended(self) -> bool:
        """From any thread: whether either side has hung up."""
        if (fd := self.socket.fileno()) < 0:
            return True
        poll = select.poll()
        poll.register(fd, select.POLLRDHUP)
        return bool(poll.poll(0))

    def abort(self) -> None:
        """Wake the thread that uses it. `close` alone would leave a blocked read writing."""
        self.aborted = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def _fill(self, view: memoryview, patience: float | None) -> None:
        receive = self.socket.recv_into
        self._move(lambda at: receive(view[at:], 0, socket.MSG_WAITALL), len(view), patience)

    def _move_runs(self, call: Callable[[int, Ints], int], runs: Ints) -> None:
        self._move(
            lambda at: call(self.socket.fileno(), syscalls.skip(runs, at) if at else runs),
            syscalls.total(runs),
        )

    def _move(self, step: Callable[[int], int], count: int, patience: float | None = None) -> None:
        """`step` is told how many bytes have moved, and moves some more."""
        done, silence = 0, Silence(patience or self.patience)
        while done < count:
            try:
                if not (moved := step(done)):
                    raise LinkError("it closed the connection")
            except BlockingIOError:
                moved = 0
            except OSError as error:
                raise LinkError(f"the connection failed: {error.strerror}") from None
            if (done := done + moved) < count:
                silence.check(done)
