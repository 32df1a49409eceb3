"""Which ports each GPU gets. Pure, so that all the processes of a machine agree."""

from collections import Counter
from collections.abc import Collection

from weightwire.fabric.rdma.pci import PciDevice, distance
from weightwire.fabric.rdma.ports import Port


def assign(gpus: Collection[PciDevice], ports: Collection[Port]) -> dict[str, list[Port]]:
    """By GPU address. Each gets one of its nearest ports, and a share of those that are left."""
    if not ports:
        return {}
    # Where the tree is flat, the order of addresses is the only hint of which belong together.
    in_order = sorted(ports, key=lambda port: (port.pci.address, port.device, port.number))
    nearest = {gpu.address: _nearest(gpu, in_order) for gpu in gpus}
    users: Counter[tuple[str, int]] = Counter()
    given: dict[str, list[Port]] = {}

    def give(gpu: str, port: Port) -> None:
        given.setdefault(gpu, []).append(port)
        users[_link(port)] += 1

    # Those with the least choice go first, so that the others can even things out.
    turns = sorted(nearest, key=lambda gpu: (len({_link(port) for port in nearest[gpu]}), gpu))
    for gpu in turns:
        give(gpu, min(nearest[gpu], key=lambda port: users[_link(port)]))
    for port in in_order:
        if not users[_link(port)] and (takers := [gpu for gpu in turns if port in nearest[gpu]]):
            give(min(takers, key=lambda gpu: len(given[gpu])), port)
    return given


def _nearest(gpu: PciDevice, ports: list[Port]) -> list[Port]:
    distances = [distance(gpu, port.pci) for port in ports]
    least = min(distances)
    return [port for port, far in zip(ports, distances, strict=True) if far == least]


def _link(port: Port) -> tuple[str, int]:
    """The cable, which all the virtual functions of one NIC share."""
    return port.pci.physical_function or port.pci.address or port.device, port.number
