"""What tells this machine and its network from others."""

import os
import socket
from functools import cache
from pathlib import Path

from weightwire.fabric.rdma.nics import ports_for, rdma_ports
from weightwire.fabric.rdma.ucx_devices import ucx_net_devices
from weightwire.settings import Settings


@cache
def machine_id() -> str:
    """Equal for all processes under one running kernel, in containers too."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def network_id() -> str:
    """Equal for all processes that share a loopback interface."""
    try:
        return f"{machine_id()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return machine_id()


@cache
def has_rdma() -> bool:
    """Whether transfers have an RDMA port to use. With none, UCX would emulate reads over TCP."""
    return bool(ports_for([]))


def may_use_rdma(settings: Settings) -> bool:
    """With no token NIXL is kept to loopback, unless the user has given UCX its devices."""
    if settings.requires_tls:  # RDMA is not encrypted.
        return False
    return has_rdma() and bool(
        settings.token or settings.insecure or "UCX_NET_DEVICES" in os.environ
    )


def why_no_rdma(settings: Settings) -> str:
    """If this machine has RDMA ports that the user has not ruled out, and uses none of them."""
    if settings.requires_tls:
        return ""
    if has_rdma() and not may_use_rdma(settings):
        return "NIXL is kept to loopback: set `token`, or `insecure`"
    return _why_no_port_works()


@cache
def _why_no_port_works() -> str:
    ports = [port for port in rdma_ports() if ucx_net_devices().allows(str(port))]
    if not ports or not all(port.left_out for port in ports):
        return ""
    return f"no port works here ({ports[0]}: {ports[0].left_out}): see `weightwire doctor`"
