"""NIXL's own exchange of metadata over TCP, for agents that are not ours.

NIXL's listener would take every interface, and load whatever anybody sends it. So we speak its
messages ourselves, and only hand out: each is a 64-bit length, a command, and its argument.
"""

import logging
import socket
import struct
from contextlib import closing, suppress

from weightwire.transport.channel import Channel, LinkError
from weightwire.transport.listener import Listener
from weightwire.transport.tcp import dial_tcp

log = logging.getLogger(__name__)

MAX_METADATA_BYTES = 256 << 20

_LENGTH = struct.Struct("=Q")
_ASK, _GIVE = b"NIXLCOMM:SEND", b"NIXLCOMM:LOAD"
_MAX_REQUEST_BYTES = 4096
_NO_LINGER = struct.pack("ii", 1, 0)


def fetch_metadata(address: str, patience: float) -> bytes:
    with closing(dial_tcp(address, patience, None)) as channel:
        _send(channel, _ASK)
        if not (reply := _receive(channel, MAX_METADATA_BYTES)).startswith(_GIVE):
            raise LinkError("what answers at its metadata port is not NIXL", lasting=True)
        return reply[len(_GIVE) :]


class MetadataListener(Listener):
    """Ends each connection with a reset.

    NIXL keeps its connection to an address for good, and does not notice an orderly end. It would
    send its next question there, and wait for the answer until it timed out.
    """

    def __init__(self, sock: socket.socket, metadata: bytes, patience: float, idle: float) -> None:
        self._reply, self._idle_seconds = _GIVE + metadata, idle
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)  # Connections inherit it.
        super().__init__([sock], self._hand_out, patience)

    def _hand_out(self, channel: Channel) -> None:
        channel.mark_known()  # It checks no token, and NIXL keeps its connections idle.
        try:
            while channel.has_news(self._idle_seconds):
                if _receive(channel, _MAX_REQUEST_BYTES) != _ASK:
                    return
                _send(channel, self._reply)
        except LinkError as error:
            log.debug("A reader of NIXL's metadata left: %s", error)

    def _end(self, channel: Channel) -> None:
        with suppress(OSError):  # This wakes its thread, and sends nothing.
            channel.socket.shutdown(socket.SHUT_RD)


def _send(channel: Channel, message: bytes) -> None:
    channel.send_bytes(_LENGTH.pack(len(message)) + message)


def _receive(channel: Channel, limit: int) -> bytes:
    (length,) = _LENGTH.unpack(channel.receive_bytes(_LENGTH.size))
    if length > limit:
        raise LinkError("what it sent is not one of NIXL's messages", lasting=True)
    return channel.receive_bytes(length)
