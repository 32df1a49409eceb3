"""Bytes between processes. `base` has the contract, and each transport has a module beside it."""

from weightwire.settings import Settings
from weightwire.transport.base import Transport
from weightwire.transport.local import LocalTransport
from weightwire.transport.nixl import NixlTransport
from weightwire.transport.nixl_wiring import PortsFor
from weightwire.transport.tcp import TcpTransport


def make_transports(
    settings: Settings, ports_for: PortsFor = lambda gpus: ()
) -> dict[str, Transport]:
    """One of each, for one client. None does any work before it is used."""
    nixl = NixlTransport(settings, ports_for)
    return {t.name: t for t in (TcpTransport(settings), LocalTransport(), nixl)}
