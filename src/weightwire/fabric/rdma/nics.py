"""Which RDMA ports transfers use.

A port that cannot work is always left out. One that is merely worse than the others is left out
only in their favour, so never the last one, and never one that the user asks for.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from weightwire.aliases import value_of
from weightwire.fabric.rdma import pci
from weightwire.fabric.rdma import ports as facts
from weightwire.fabric.rdma.affinity import assign
from weightwire.fabric.rdma.ports import Listed, Port
from weightwire.fabric.rdma.sysfs import text_of
from weightwire.fabric.rdma.ucx_devices import DeviceList, ucx_net_devices

__all__ = ["Port", "ports_for", "rdma_ports"]

NOT_ALLOWED = "UCX_NET_DEVICES leaves it out"
NOT_PINNED = "MX_RDMA_NIC_PIN leaves it out"
NO_DRIVER = "it has no uverbs device"
NOT_GIVEN = "its uverbs device is not in this container"
NO_ACCESS = "this user may not open its uverbs device"
DOWN = "it is down"
NO_ADDRESS = "it has no address (GID) here"
ELSEWHERE = "its interface is in another network namespace"
BONDED = "it is bonded"
OTHER_FABRIC = "it is on another kind of network than the main ports"
SLOW = "it is slower than the main ports"

_Kind = TypeVar("_Kind", bound=Hashable)


def rdma_ports(sysfs: Path = Path("/sys"), dev: Path = Path("/dev")) -> list[Port]:
    """Every port that sysfs lists. Those that transfers may use have no `left_out`."""
    (wishes, unwished), files = _wishes(), facts.verbs_files(sysfs, dev)
    listed = {facts.describe(entry, sysfs): entry for entry in facts.listed_ports(sysfs)}
    reasons = {
        port: _why_broken(port, entry, files.get(port.device))
        or ("" if wishes.allows(str(port)) else unwished)
        for port, entry in listed.items()
    }
    rules: dict[str, Callable[[list[Port]], list[Port]]] = {
        ELSEWHERE: lambda ports: _elsewhere(ports, listed),
        BONDED: _needless_bonds,
        OTHER_FABRIC: _off_the_main_fabric,
        SLOW: _slow,
    }
    for reason, worse_among in rules.items():
        if left := [port for port in listed if not reasons[port]]:
            reasons |= {
                port: reason for port in worse_among(left) if not wishes.asks_for(str(port))
            }
    return [replace(port, left_out=reason) for port, reason in reasons.items()]


def ports_for(
    gpus: Sequence[str],
    sysfs: Path = Path("/sys"),
    dev: Path = Path("/dev"),
    procfs: Path = Path("/proc"),
) -> tuple[Port, ...]:
    """The ports for the memory of the GPUs with these PCI bus ids.

    Host memory (no GPUs) gets every usable port, and so does a GPU that sysfs does not show.
    """
    ports = rdma_ports(sysfs, dev)
    usable = tuple(port for port in ports if not port.left_out)
    if not gpus or not usable:
        return usable
    sharers = pci.gpus_in(sysfs)
    if any(port.left_out == NOT_GIVEN for port in ports):
        # A container that has ports of its own does not share them with its neighbours' GPUs.
        sharers = [gpu for gpu in sharers if pci.has_device_file(gpu, dev, procfs)] or sharers
    given = assign(sharers, usable)
    chosen = {port for gpu in gpus for port in given.get(pci.sysfs_address(gpu), usable)}
    return tuple(port for port in usable if port in chosen)


def _wishes() -> tuple[DeviceList, str]:
    """The user's choice of ports, and what to say of the others."""
    if pinned := value_of("MX_RDMA_NIC_PIN"):
        return DeviceList(pinned, negated=False), NOT_PINNED
    return ucx_net_devices(), NOT_ALLOWED


def _why_broken(port: Port, listed: Listed, file: Path | None) -> str:
    if file is None:
        return NO_DRIVER
    if not os.access(file, os.R_OK | os.W_OK):
        return NO_ACCESS if os.path.exists(file) else NOT_GIVEN
    if not facts.is_active(text_of(listed.folder / "state")):
        return DOWN
    return NO_ADDRESS if port.link_layer == "Ethernet" and facts.lacks_address(listed) else ""


def _elsewhere(ports: list[Port], listed: dict[Port, Listed]) -> list[Port]:
    """A privileged pod can open every port of its host, but has the interfaces of only its own."""
    roce = [port for port in ports if port.link_layer == "Ethernet"]
    away = [port for port in roce if not facts.has_interface(listed[port])]
    return away if len(away) < len(roce) else []


def _needless_bonds(ports: list[Port]) -> list[Port]:
    """A bond is usually the front-end network, but some clouds bond every port of the fabric."""
    bonds, plain = [p for p in ports if p.bonded], [p for p in ports if not p.bonded]
    return bonds if plain and _capacity(bonds) <= 2 * _capacity(plain) else []


def _off_the_main_fabric(ports: list[Port]) -> list[Port]:
    """A GPU that was given a RoCE port could not reach one that was given InfiniBand."""
    main = _main(ports, lambda port: port.link_layer)
    return [port for port in ports if port.link_layer != main]


def _slow(ports: list[Port]) -> list[Port]:
    main = _main(ports, lambda port: port.gigabits)
    return [port for port in ports if 0 < port.gigabits < main]


def _main(ports: list[Port], kind_of: Callable[[Port], _Kind]) -> _Kind:
    """The kind that carries the most, so that one fast storage port does not oust eight others."""
    groups = defaultdict(list)
    for port in ports:
        groups[kind_of(port)].append(port)
    # Of two that carry the same, the one with faster ports. InfiniBand sorts after Ethernet.
    return max(groups, key=lambda kind: (_capacity(groups[kind]), -len(groups[kind]), str(kind)))


def _capacity(ports: list[Port]) -> float:
    return sum(port.gigabits for port in ports)
