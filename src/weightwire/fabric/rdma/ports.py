"""The RDMA ports that sysfs lists, and what it says of each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from weightwire.fabric.rdma.pci import PciDevice, device_at
from weightwire.fabric.rdma.sysfs import names_in, text_of

_AMAZON = "0x1d0f"


class Listed(NamedTuple):
    device: str
    number: int
    folder: Path

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    gigabits: float = 0.0
    """A second. 0 if it is not known."""
    link_layer: str = ""
    """`InfiniBand`, `Ethernet` (which is RoCE) or `EFA`."""
    pci: PciDevice = field(default_factory=PciDevice)
    bonded: bool = False
    left_out: str = field(default="", compare=False)
    """Why transfers do not use it. Empty if they may."""

    @property
    def is_efa(self) -> bool:
        return self.link_layer == "EFA"

    def __str__(self) -> str:
        """As UCX names it."""
        return f"{self.device}:{self.number}"


def listed_ports(sysfs: Path) -> list[Listed]:
    devices = sysfs / "class/infiniband"
    return [
        Listed(device, int(number), devices / device / "ports" / number)
        for device in names_in(devices)
        for number in names_in(devices / device / "ports")
        if number.isdecimal()
    ]


def describe(listed: Listed, sysfs: Path) -> Port:
    hardware = _hardware_of(listed)
    is_efa = text_of(hardware / "vendor") == _AMAZON
    interface = text_of(listed.folder / "gid_attrs/ndevs/0")
    return Port(
        listed.device,
        listed.number,
        gigabits_in(text_of(listed.folder / "rate")),
        "EFA" if is_efa else text_of(listed.folder / "link_layer"),
        device_at(hardware),
        # udev may have renamed `mlx5_bond_0`, and a container does not see the host's `bond0`.
        bonded="bond" in listed.device
        or bool(interface and names_in(sysfs / "class/net" / interface / "bonding")),
    )


def is_active(state: str) -> bool:
    return state.startswith(("4:", "5:"))  # ACTIVE and ACTIVE_DEFER.


def gigabits_in(rate: str) -> float:
    found = re.match(r"([0-9]{1,9}(?:\.[0-9]+)?) Gb/sec", rate)
    return float(found[1]) if found else 0.0


def verbs_files(sysfs: Path, dev: Path) -> dict[str, Path]:
    """The file through which a process uses each RDMA device, whether or not it is there."""
    folder = sysfs / "class/infiniband_verbs"
    return {
        text_of(folder / name / "ibdev"): dev / "infiniband" / name for name in names_in(folder)
    }


def lacks_address(listed: Listed) -> bool:
    """Whether its table of GIDs is all zeros."""
    gids = listed.folder / "gids"
    slots = names_in(gids)
    return bool(slots) and not any(text_of(gids / slot).strip("0:") for slot in slots)


def has_interface(listed: Listed) -> bool:
    """sysfs shows a device's network interfaces only in the namespace that has them."""
    return bool(names_in(_hardware_of(listed) / "net"))


def _hardware_of(listed: Listed) -> Path:
    return listed.folder.parent.parent / "device"
