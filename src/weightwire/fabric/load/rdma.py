"""The RDMA ports that carry transfers, and their counters."""

import logging
import socket
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path

from weightwire.fabric.load.counters import Counters, at_ceiling
from weightwire.fabric.load.netlink import RdmaNetlink
from weightwire.fabric.rdma.ports import Listed, gigabits_in, is_active, listed_ports
from weightwire.fabric.rdma.sysfs import read_text
from weightwire.fabric.rdma.ucx_devices import ucx_net_devices
from weightwire.telemetry import printable

log = logging.getLogger(__name__)

_WORD_BYTES = 4
_OPTIONAL_COUNTERS = ("rdma_tx_bytes", "rdma_rx_bytes")


class RdmaPorts:
    def __init__(
        self, sysfs: Path, open_netlink: Callable[[], socket.socket], clock: Callable[[], float]
    ) -> None:
        self._sysfs = sysfs
        self._open_netlink = open_netlink
        self._clock = clock
        self._warned = False

    def read(self, in_use: Collection[str], deadline: float) -> dict[str, Counters]:
        """The counters of each chosen port that is up and can be read."""
        links = {}
        with closing(RdmaNetlink(self._open_netlink, deadline)) as netlink:
            for port in _chosen(listed_ports(self._sysfs), in_use):
                try:
                    if is_active(read_text(port.folder / "state")):
                        links[str(port)] = self._counters(port, netlink)
                except (OSError, ValueError) as error:
                    level = logging.DEBUG if self._warned else logging.WARNING
                    self._warned = True
                    cause = printable(f"{port}: {error}")
                    log.log(level, "Load leaves out the RDMA port %s.", cause)
        return links

    def _counters(self, port: Listed, netlink: RdmaNetlink) -> Counters:
        rate = _bytes_per_second(read_text(port.folder / "rate"))
        try:
            sent = int(read_text(port.folder / "counters/port_xmit_data"))
            received = int(read_text(port.folder / "counters/port_rcv_data"))
            source, unit = "sysfs", _WORD_BYTES
        except (OSError, ValueError):  # A pod's view of a virtual function has no counters.
            sent, received = _optional_counters(port, netlink)
            source, unit = "netlink", 1
        saturated = at_ceiling(sent, received)
        return Counters(source, rate, sent * unit, received * unit, self._clock(), saturated)


def _chosen(ports: list[Listed], in_use: Collection[str]) -> list[Listed]:
    if in_use:
        return [port for port in ports if str(port) in in_use]
    wishes = ucx_net_devices()
    allowed = [port for port in ports if wishes.allows(str(port))]
    return allowed if allowed or wishes.negated else ports


def _optional_counters(port: Listed, netlink: RdmaNetlink) -> list[int]:
    counters = netlink.port_counters(port.device, port.number)
    if not all(name in counters for name in _OPTIONAL_COUNTERS):
        raise ValueError(
            "it has no byte counters. Enable them with "
            f"`rdma statistic set link {port.device}/{port.number} "
            f"optional-counters {','.join(_OPTIONAL_COUNTERS)}`"
        )
    return [counters[name] for name in _OPTIONAL_COUNTERS]


def _bytes_per_second(rate: str) -> float:
    if not (gigabits := gigabits_in(rate)):
        raise ValueError(f"its rate is {rate!r}")
    return gigabits * 1e9 / 8
