"""The connection between the two commands: lists in JSON, and a pulse that shows who is alive."""

import contextlib
import json
import socket
import struct
import threading
import time
from typing import Any, Self

from weightwire.documents import parse_json
from weightwire.errors import Unavailable, WeightwireError
from weightwire.transport.channel import Channel, LinkError

PULSE_SECONDS = 1.0

_LENGTH = struct.Struct("<I")
_MAX_BYTES = 256 << 20  # NIXL's metadata, with a key for each of many tensors.
_SILENT_STALLS = 3  # In `stall_timeout`s. A benchmark fills the link that the pulse shares.
_PARTING_SECONDS = 2.0
_MAX_REASON = 1000


class PairError(Unavailable):
    """The two commands did not meet, or one has lost the other."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}: {fix}")
        self.cause, self.fix = cause, fix


class Link:
    """As a context manager, it tells the other command of the error that ends this one."""

    def __init__(self, channel: Channel, stall_timeout: float) -> None:
        self.our_ip = _plain(channel.socket.getsockname()[0])
        self.their_ip = _plain(channel.socket.getpeername()[0])
        self._channel = channel
        self._patience = max(_SILENT_STALLS * stall_timeout, 2 * PULSE_SECONDS)
        channel.set_patience(self._patience)
        self._heard = time.monotonic()
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._pulse = threading.Thread(target=self._beat, name="weightwire-pulse", daemon=True)
        self._pulse.start()

    def fileno(self) -> int:
        return self._channel.socket.fileno()

    def send(self, *message: object) -> None:
        body = json.dumps(message).encode()
        with self._sending:
            try:
                self._channel.send_bytes(_LENGTH.pack(len(body)) + body)
            except LinkError:  # `poll` reports it, after any last words that say why.
                self._channel.abort()

    def poll(self) -> list[Any] | None:
        """The next message, if it is here. Call it at least once in each `PULSE_SECONDS`."""
        while self._channel.has_news():
            match message := self._read():
                case ["pulse"]:
                    continue
                case ["stopped", str(why)]:
                    cause = f"The command on {self.their_ip} stopped ({why[:_MAX_REASON]})"
                    raise PairError(cause, "see its output, and run both again")
                case list():
                    return message
            raise self.confused()
        if time.monotonic() - self._heard > self._patience:
            raise self._lost(f"it was silent for {self._patience:.3g} s")
        return None

    def receive(self, seconds: float) -> list[Any]:
        deadline = time.monotonic() + seconds
        while (message := self.poll()) is None:
            if time.monotonic() > deadline:
                raise self._lost(f"it did not answer in {seconds:.3g} s")
            self._channel.has_news(PULSE_SECONDS)
        return message

    def confused(self) -> PairError:
        return PairError(
            f"The command on {self.their_ip} sent a message that this one does not allow",
            "install the same version of weightwire on both hosts",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.send("stopped", "it was interrupted")
        elif isinstance(error, WeightwireError | OSError):
            self.send("stopped", error.cause if isinstance(error, PairError) else str(error))
        self._closed.set()
        self._pulse.join()
        # Closing with a pulse unread would reset the connection, and lose our last message.
        with contextlib.suppress(OSError), self._channel.socket as sock:
            sock.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + _PARTING_SECONDS
            while (left := deadline - time.monotonic()) > 0:
                if not self._channel.has_news(left) or not sock.recv(1 << 16):
                    break

    def _read(self) -> object:
        try:
            (length,) = _LENGTH.unpack(self._channel.receive_bytes(_LENGTH.size))
            if length > _MAX_BYTES:
                raise self.confused()
            message = parse_json(self._channel.receive_bytes(length))
        except LinkError as error:
            raise self._lost(str(error)) from None
        except ValueError:
            raise self.confused() from None
        self._heard = time.monotonic()
        return message

    def _lost(self, how: str) -> PairError:
        cause = f"The command on {self.their_ip} is lost, as {how}"
        return PairError(cause, "see its output, check the network, and run both again")

    def _beat(self) -> None:
        while not self._closed.wait(PULSE_SECONDS):
            self.send("pulse")


def _plain(ip: str) -> str:
    """A socket that listens on `[::]` shows an IPv4 address in IPv6's form."""
    return ip.removeprefix("::ffff:") if "." in ip else ip
