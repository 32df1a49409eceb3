"""Bytes between processes. `base` has the contract, and each transport has a module beside it."""

from weightwire.transport.base import Transport
from weightwire.transport.local import LocalTransport
from weightwire.transport.nixl import NixlTransport
from weightwire.transport.tcp import TcpTransport


def make_transports(loopback_only: bool) -> dict[str, Transport]:
    """One of each, for one client. None does any work before it is used."""
    return {t.name: t for t in (TcpTransport(), LocalTransport(), NixlTransport(loopback_only))}
