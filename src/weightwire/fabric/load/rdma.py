"""The RDMA ports that carry transfers, and their counters."""

import logging
import os
import re
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from weightwire.fabric.load.counters import Counters, at_ceiling
from weightwire.fabric.load.netlink import RdmaNetlink
from weightwire.telemetry import printable

log = logging.getLogger(__name__)

_WORD_BYTES = 4
_OPTIONAL_COUNTERS = ("rdma_tx_bytes", "rdma_rx_bytes")


class _Port(NamedTuple):
    device: str
    number: int
    folder: Path

    def __str__(self) -> str:
        return f"{self.device}/{self.number}"


class RdmaPorts:
    def __init__(
        self, sysfs: Path, open_netlink: Callable[[], socket.socket], clock: Callable[[], float]
    ) -> None:
        self._devices = sysfs / "class/infiniband"
        self._open_netlink = open_netlink
        self._clock = clock
        self._warned = False

    def read(self, deadline: float) -> dict[str, Counters]:
        """The counters of each chosen port that is up and can be read."""
        links = {}
        with closing(RdmaNetlink(self._open_netlink, deadline)) as netlink:
            for port in _chosen(self._listed(), os.environ.get("UCX_NET_DEVICES", "")):
                try:
                    if _read(port.folder / "state").startswith(("4:", "5:")):  # Both are ACTIVE.
                        links[str(port)] = self._counters(port, netlink)
                except (OSError, ValueError) as error:
                    level = logging.DEBUG if self._warned else logging.WARNING
                    self._warned = True
                    cause = printable(f"{port}: {error}")
                    log.log(level, "Load leaves out the RDMA port %s.", cause)
        return links

    def _listed(self) -> list[_Port]:
        ports = []
        with suppress(OSError):
            for device in sorted(os.listdir(self._devices)):
                folder = self._devices / device / "ports"
                with suppress(OSError, ValueError):
                    ports += [_Port(device, int(n), folder / n) for n in os.listdir(folder)]
        return ports

    def _counters(self, port: _Port, netlink: RdmaNetlink) -> Counters:
        rate = _bytes_per_second(_read(port.folder / "rate"))
        try:
            sent = int(_read(port.folder / "counters/port_xmit_data"))
            received = int(_read(port.folder / "counters/port_rcv_data"))
            source, unit = "sysfs", _WORD_BYTES
        except (OSError, ValueError):  # A pod's view of a virtual function has no counters.
            sent, received = _optional_counters(port, netlink)
            source, unit = "netlink", 1
        saturated = at_ceiling(sent, received)
        return Counters(source, rate, sent * unit, received * unit, self._clock(), saturated)


def _chosen(ports: list[_Port], ucx_net_devices: str) -> list[_Port]:
    text = ucx_net_devices.strip()
    names = {name.strip() for name in text.removeprefix("^").split(",")}
    named = [port for port in ports if names & {port.device, f"{port.device}:{port.number}"}]
    if text.startswith("^"):
        return [port for port in ports if port not in named]
    return named or ports


def _optional_counters(port: _Port, netlink: RdmaNetlink) -> list[int]:
    counters = netlink.port_counters(port.device, port.number)
    if not all(name in counters for name in _OPTIONAL_COUNTERS):
        raise ValueError(
            "it has no byte counters. Enable them with "
            f"`rdma statistic set link {port} optional-counters {','.join(_OPTIONAL_COUNTERS)}`"
        )
    return [counters[name] for name in _OPTIONAL_COUNTERS]


def _bytes_per_second(rate: str) -> float:
    found = re.match(r"([0-9]+(?:\.[0-9]+)?) Gb/sec", rate)
    if not found or not float(found[1]):
        raise ValueError(f"its rate is {rate!r}")
    return float(found[1]) * 1e9 / 8


def _read(path: Path) -> str:
    # `open` makes twice the system calls, and each waits for the GIL in a busy process.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 256).decode().strip()
    finally:
        os.close(descriptor)
