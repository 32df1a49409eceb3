"""A holder's listening sockets, and a thread for each connection to them."""

import contextlib
import logging
import selectors
import socket
import threading
import time

from weightwire import addresses
from weightwire.addresses import Address
from weightwire.errors import InvalidInput, Unavailable
from weightwire.settings import Settings
from weightwire.transfer.door import serve_channel
from weightwire.transfer.session import Shop
from weightwire.transport.channel import Channel, close_in_children
from weightwire.transport.local import listen_locally
from weightwire.transport.tcp import tcp_channel

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048


class HolderServer:
    """Listens from the moment that it exists, so that its `address` is never a guess."""

    def __init__(self, shop: Shop) -> None:
        self._shop = shop
        host, tcp = _bind(shop.settings)
        self.ip, port = tcp.getsockname()[:2]
        self.address = str(Address(host, port))
        self.local_socket = ""
        self._listeners = [tcp]
        if shop.transports["local"].why_unusable() is None:
            self.local_socket, local = listen_locally()
            self._listeners.append(local)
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
                channel = wrap(sock, self._shop.settings.stall_timeout)
            except OSError:
                return  # The reader has already hung up.
            self._channels.add(channel)
            try:
                serve_channel(channel, self._shop)
            finally:
                self._channels.remove(channel)


def _bind(settings: Settings) -> tuple[str, socket.socket]:
    """The host to advertise, and a socket that listens there."""
    host = settings.host
    try:
        ip = addresses.resolve(host)[0] if host else ""
    except OSError as error:
        raise InvalidInput(
            f"The `host` setting {host!r} does not resolve: {error.strerror}"
        ) from None
    if not ip or addresses.is_wildcard(ip):
        host = _route(settings)
        if not ip or (":" in host and ":" not in ip):
            ip = host
    elif addresses.is_loopback(ip):
        host = ip  # A name would mean another machine to whoever looks it up elsewhere.
    if not addresses.is_loopback(ip):
        settings.require_protection("This holder", ip)

    cause = ""
    for port in settings.port:
        try:
            return host, addresses.listen_on(ip, port)
        except OSError as error:
            cause = addresses.explain(error)
    ports = "-".join(map(str, sorted({settings.port[0], settings.port[-1]})))
    raise InvalidInput(
        f"Cannot listen on {ip}, port {ports} ({cause}): change the `port` setting, or set `host` "
        "to an address of this machine"
    )


def _route(settings: Settings) -> str:
    for peer in settings.peers:
        with contextlib.suppress(OSError):
            return addresses.route_to(peer)
    try:
        if settings.peers:  # A Service's name resolves only once one of its pods is ready.
            return addresses.resolve(socket.gethostname())[0]
        return addresses.route_to(settings.server)
    except OSError as error:
        whom, setting = f"the coordinator at {settings.server}", "server"
        if settings.peers:
            whom, setting = str(settings.peers[0]), "peers"
        raise Unavailable(
            f"No address of this machine reaches {whom} ({error.strerror}): check the `{setting}` "
            "setting, or name the address that readers should dial in the `host` setting "
            "(WEIGHTWIRE_HOST)"
        ) from None
