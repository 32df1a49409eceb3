"""`tcp`: the bytes follow the reply on the channel, from tensor to tensor with no copy between.

When the settings require TLS, that channel is a `TlsChannel`.
"""

import socket

from weightwire.addresses import parse_address
from weightwire.layout.columns import Ints
from weightwire.memory import gil
from weightwire.memory.landing import Landing
from weightwire.memory.lanes import usable_cores
from weightwire.memory.window import Window
from weightwire.protocol import certificates
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.protocol.peer_pb2 import Data, Reply
from weightwire.settings import Settings
from weightwire.transport.base import Transport
from weightwire.transport.channel import Channel, LinkError
from weightwire.transport.throttle import Throttle
from weightwire.transport.tls import TlsChannel

# One flow rarely fills a real link, and a holder whose GIL is busy answers each one late.
_STREAMS = 4
_SAME_HOST_BUFFER_BYTES = 512 << 10


class NobodyListens(LinkError):
    pass


class TcpTransport(Transport):
    name = "tcp"
    one_sided = False

    def __init__(self, settings: Settings) -> None:
        self._settings, rate = settings, settings.max_upload_rate
        self._throttle = Throttle(rate) if rate else None

    def lanes(self) -> int:
        # Lanes that decrypt only queue for a core. Beside a busy thread, their waits overlap.
        if self._settings.requires_tls and not gil.is_contended():
            return min(max(usable_cores(), 2), _STREAMS)
        return _STREAMS

    def dial(self, holder: Holder, patience: float) -> Channel:
        return dial_tcp(holder.address, patience, self._settings)

    def send(self, channel: Channel, data: Data, window: Window) -> None:
        self.send_with(channel, Reply(data=data), window.runs)

    def send_with(self, channel: Channel, reply: Reply, runs: Ints) -> None:
        if self._throttle is None:
            channel.send(reply, runs)
            return
        channel.send(reply)
        for part in self._throttle.pace(runs):
            channel.send_runs(part)

    def receive(self, channel: Channel, data: Data, landing: Landing) -> None:
        for part in landing:
            channel.receive_into(landing.window.runs[part])


def dial_tcp(address: str, patience: float, settings: Settings | None) -> Channel:
    """`settings` is `None` only for a protocol that has no TLS."""
    try:
        sock = socket.create_connection(target := parse_address(address), timeout=patience)
    except ValueError as error:
        raise LinkError(f"its address is malformed: {error}", lasting=True) from None
    except OSError as error:
        cause = error.strerror or f"no answer in {patience:.3g} s"
        kind = NobodyListens if isinstance(error, ConnectionRefusedError) else LinkError
        raise kind(f"it cannot be dialled: {cause}") from None
    try:
        return tcp_channel(sock, patience, settings, target.host)
    except OSError as error:
        sock.close()
        raise LinkError(f"the connection failed: {error.strerror}") from None


def tcp_channel(
    sock: socket.socket, patience: float, settings: Settings | None = None, dialled: str = ""
) -> Channel:
    """The listening end has dialled no host."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Small buffers stay in the CPU's cache. A real link needs the kernel's own tuning instead.
    if sock.getpeername()[0] == sock.getsockname()[0]:
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            sock.setsockopt(socket.SOL_SOCKET, option, _SAME_HOST_BUFFER_BYTES)
    if settings is None or not settings.requires_tls:
        return Channel(sock, patience)
    files = certificates.current(settings)
    if dialled:
        name = certificates.name_for_holder(settings, dialled)
        return TlsChannel(sock, patience, files.dialling, name)
    return TlsChannel(sock, patience, files.serving(), None)
