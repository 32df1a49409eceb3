"""A holder's listening sockets."""

import contextlib
import socket
from functools import partial

from weightwire import addresses
from weightwire.addresses import Address
from weightwire.errors import InvalidInput, Unavailable
from weightwire.protocol import tls
from weightwire.settings import Settings
from weightwire.transfer.serving.admission import serve_channel
from weightwire.transfer.serving.session import HolderContext
from weightwire.transport.listener import Listener
from weightwire.transport.local import listen_locally
from weightwire.transport.tcp import tcp_channel


class HolderServer(Listener):
    """Listens from the moment that it exists, so that its `address` is never a guess."""

    def __init__(self, context: HolderContext) -> None:
        settings = context.settings
        tls.server_context(settings)  # It may have no certificate to serve with.
        host, tcp = bind(settings)
        self.ip, port = tcp.getsockname()[:2]
        self.address = str(Address(host, port))
        self.local_socket = ""
        sockets = [tcp]
        if context.transports["local"].why_unusable() is None:
            self.local_socket, local = listen_locally()
            sockets.append(local)
        answer, wrap = (
            partial(serve_channel, context=context),
            partial(tcp_channel, settings=settings),
        )
        super().__init__(sockets, answer, settings.stall_timeout, wrap)


def bind(
    settings: Settings, setting: str = "port", who: str = "This holder"
) -> tuple[str, socket.socket]:
    """The host to advertise, and a socket that listens there, on a port of that setting."""
    host, allowed = settings.host, getattr(settings, setting)
    try:
        ip = addresses.own_ip(host) if host else ""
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
        settings.require_protection(who, ip)

    cause = ""
    for port in allowed:
        try:
            return host, addresses.listen_on(ip, port)
        except OSError as error:
            cause = addresses.explain(error)
    ports = "-".join(map(str, sorted({allowed[0], allowed[-1]})))
    raise InvalidInput(
        f"Cannot listen on {ip}, port {ports} ({cause}): change the `{setting}` setting, or set "
        "`host` to an address of this machine"
    )


def _route(settings: Settings) -> str:
    for peer in settings.peers or settings.server[:-1]:
        with contextlib.suppress(OSError):
            return addresses.route_to(peer)
    try:
        if settings.peers:  # A Service's name resolves only once one of its pods is ready.
            return addresses.own_ip(socket.gethostname())
        return addresses.route_to(settings.server[-1])
    except OSError as error:
        whom, setting = f"the coordinator at {settings.server}", "server"
        if settings.peers:
            whom, setting = str(settings.peers[0]), "peers"
        raise Unavailable(
            f"No address of this machine reaches {whom} ({error.strerror}): check the `{setting}` "
            "setting, or name the address that readers should dial in the `host` setting "
            "(WEIGHTWIRE_HOST)"
        ) from None
