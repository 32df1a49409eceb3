"""Where devices sit in the PCI tree, and how far apart. Nothing here raises on an odd sysfs."""

import os
import re
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from weightwire.fabric.rdma.sysfs import names_in, text_of

_ADDRESS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_HOST_BRIDGE = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")
# By vendor: NVIDIA, AMD and Intel. The class alone would take in a server's management display.
_GPU_CLASSES = {"0x10de": ("0x03",), "0x1002": ("0x03", "0x12"), "0x8086": ("0x0380",)}


class Reach(IntEnum):
    """The widest thing that bytes cross between two devices, nearest first."""

    SWITCH = 0
    HOST_BRIDGE = 1
    NUMA_NODE = 2
    UNKNOWN = 3
    OTHER_NUMA_NODE = 4


@dataclass(frozen=True)
class PciDevice:
    path: tuple[str, ...] = ()
    """From the host bridge down to the device. Empty for one that is not on PCI."""
    numa_node: int | None = None
    physical_function: str = ""
    """For a virtual function, the address of the device that it is part of, if that shows."""

    @property
    def address(self) -> str:
        return self.path[-1] if self.path else ""


def sysfs_address(bus_id: str) -> str:
    """CUDA writes capitals and NVML eight digits of domain, where sysfs has neither."""
    found = _ADDRESS.fullmatch(bus_id.strip().lower())
    return f"{int(found[1], 16):04x}:{found[2]}" if found else ""


def device_at(link: Path) -> PciDevice:
    """The device that a link in sysfs leads to, or the one that carries it."""
    folder = Path(os.path.realpath(link))
    while folder.name and not _ADDRESS.fullmatch(folder.name):
        folder = folder.parent
    if not folder.name:
        return PciDevice()
    path = (part for part in folder.parts if _ADDRESS.fullmatch(part) or _HOST_BRIDGE.match(part))
    numa_node = text_of(folder / "numa_node")  # -1 where the firmware or hypervisor does not say.
    return PciDevice(
        tuple(path),
        int(numa_node) if numa_node.isdecimal() else None,
        sysfs_address(os.path.basename(os.path.realpath(folder / "physfn"))),
    )


def gpus_in(sysfs: Path) -> list[PciDevice]:
    """Every GPU of the machine, whichever of them this process may use."""
    folder = sysfs / "bus/pci/devices"
    found = []
    for name in names_in(folder):
        classes = _GPU_CLASSES.get(text_of(folder / name / "vendor"))
        if classes and text_of(folder / name / "class").startswith(classes):
            found.append(device_at(folder / name))
    return found


def has_device_file(gpu: PciDevice, dev: Path, procfs: Path) -> bool:
    """Whether this container was given an NVIDIA GPU."""
    facts = text_of(procfs / "driver/nvidia/gpus" / gpu.address / "information")
    minor = re.search(r"^Device Minor:\s*([0-9]+)$", facts, re.MULTILINE)
    return minor is not None and os.path.exists(dev / f"nvidia{minor[1]}")


def distance(start: PciDevice, end: PciDevice) -> tuple[Reach, int]:
    """Under switches, the number says how many bridges up from `start` the two paths meet."""
    shared = len(set(start.path) & set(end.path))  # No name appears twice in a tree.
    if shared > 1:
        return Reach.SWITCH, len(start.path) - shared
    known = start.numa_node is not None and end.numa_node is not None
    # Before the host bridge, because a virtual machine may hang both sockets' devices from one.
    if known and start.numa_node != end.numa_node:
        return Reach.OTHER_NUMA_NODE, 0
    if shared:
        return Reach.HOST_BRIDGE, 0
    return (Reach.NUMA_NODE if known else Reach.UNKNOWN), 0
