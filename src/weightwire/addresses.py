"""Network addresses: how they are written, which are loopback, and how one is bound."""

import ipaddress
import os
import re
import socket
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

LOOPBACK = "127.0.0.1"

_HOST_NAME = re.compile(r"(?:[A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Addresses(tuple[Address, ...]):
    def __str__(self) -> str:
        return ",".join(map(str, self))


def parse_host(text: str) -> str:
    """Return a host name or an IP address, without brackets. Raises `ValueError`."""
    host = text.strip().removeprefix("[").removesuffix("]")
    zone = host.partition("%")[2]  # `ipaddress` takes any text for the interface.
    is_address = is_ip(host) and (not zone or (len(zone) < 16 and _HOST_NAME.fullmatch(zone)))
    if not (is_address or _HOST_NAME.fullmatch(host)):
        raise ValueError("expected a host name or an IP address, with no port")
    return host


def parse_address(text: str) -> Address:
    """Read `HOST:PORT`, where an IPv6 host may be bracketed or not. Raises `ValueError`."""
    host, _, port = text.strip().rpartition(":")
    try:
        if re.fullmatch(r"[0-9]{1,5}", port) and int(port) <= 65535:
            return Address(parse_host(host), int(port))
    except ValueError:
        pass
    raise ValueError("expected HOST:PORT, such as localhost:8001 or [::1]:8001")


def is_ip(host: str) -> bool:
    return _ip(host) is not None


def is_loopback(host: str) -> bool:
    """Whether an IP address reaches only this host."""
    ip = _ip(host)
    return ip is not None and ip.is_loopback


@lru_cache(maxsize=8192)  # Seating one reader asks this of every other.
def is_private_to_host(address: str) -> bool:
    """Whether `HOST:PORT` means another machine to whoever dials it elsewhere."""
    try:
        host = parse_address(address).host
    except ValueError:
        return False  # Whoever dials it hears what is wrong with it.
    return is_loopback(host) or host.lower() == "localhost"


def is_wildcard(host: str) -> bool:
    ip = _ip(host)
    return ip is not None and ip.is_unspecified


def resolve(host: str) -> list[str]:
    """The IP addresses of a host, IPv4 first. Raises `OSError`."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def own_ip(host: str) -> str:
    """Of a host's IP addresses, the first that this machine has, if any. Raises `OSError`.

    On a machine with only IPv6, ::1 stands in for 127.0.0.1, which is every default.
    """
    found = resolve(host)
    return next(filter(_is_own, found + ["::1"] * (LOOPBACK in found)), found[0])


def route_to(address: Address) -> str:
    """The IP address of the interface that reaches `address`. Raises `OSError`."""
    failure = OSError(f"{address.host} has no address")
    for ip in resolve(address.host):
        try:
            with socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
                probe.connect((ip, address.port))  # Asks the routing table. Nothing is sent.
                return str(probe.getsockname()[0])
        except OSError as error:
            failure = error
    raise failure


def listen_on(ip: str, port: int) -> socket.socket:
    """A listening socket. The IPv6 wildcard takes IPv4 too. Raises `OSError`."""
    family = _family(ip)
    both = family == socket.AF_INET6 and is_wildcard(ip)
    return socket.create_server((ip, port), family=family, backlog=1024, dualstack_ipv6=both)


def explain(error: OSError) -> str:
    """The cause alone, without the address that `socket` appends to it."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error.strerror)


def _is_own(ip: str) -> bool:
    with suppress(OSError), socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
        probe.bind((ip, 0))
        probe.connect((ip, 9))  # With no IPv4 address at all, the kernel lets any be bound.
        return True
    return False


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


@lru_cache(maxsize=16384)  # A coordinator checks a reader's at each of its heartbeats.
def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip
