"""Each GPU's NICs, and whether those can reach its memory."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weightwire.cli.doctor.finding import Finding
from weightwire.cli.doctor.system import System
from weightwire.fabric.rdma import pci
from weightwire.fabric.rdma.nics import ports_for
from weightwire.fabric.rdma.pci import Reach
from weightwire.memory.peer_memory import peer_memory

_WHERE = {
    Reach.SWITCH: "on its PCIe switch",
    Reach.HOST_BRIDGE: "on its host bridge",
    Reach.NUMA_NODE: "on its NUMA node",
    Reach.UNKNOWN: "at a distance that sysfs does not show",
    Reach.OTHER_NUMA_NODE: "on another NUMA node",
}


class Gpu(NamedTuple):
    bus_id: str
    has_dma_buf: bool


def check_gpus(gpus: Sequence[Gpu], system: System) -> Iterator[Finding]:
    if not gpus:
        yield _explain_absence(system)
    for index, gpu in enumerate(gpus):
        check = f"gpu {index}"
        if not (ports := ports_for([gpu.bus_id], system.sysfs, system.dev, system.procfs)):
            yield Finding(check, "ok", f"{gpu.bus_id} has no RDMA port")
            continue
        place = pci.device_at(system.sysfs / "bus/pci/devices" / pci.sysfs_address(gpu.bus_id))
        reach = max(pci.distance(place, port.pci)[0] for port in ports)
        detail = f"{gpu.bus_id} uses {', '.join(map(str, ports))}, {_WHERE[reach]}"
        if reach == Reach.OTHER_NUMA_NODE:
            fix = (
                "bring up or allow a port on this GPU's node. In Kubernetes, align the two with "
                "the kubelet's Topology Manager"
            )
            yield Finding(check, "warn", detail, fix)
        else:
            yield Finding(check, "ok", detail)


def check_peer_memory(gpus: Sequence[Gpu], system: System, has_ports: bool) -> Finding:
    if not gpus or not has_ports:
        return Finding("peer memory", "skip", "Only RDMA on a GPU needs it")
    if how := peer_memory(all(gpu.has_dma_buf for gpu in gpus), system.sysfs, system.procfs):
        return Finding("peer memory", "ok", how)
    return Finding(
        "peer memory",
        "warn",
        "There is no peer-memory module and no dma-buf, so NICs cannot reach GPU memory",
        "run `modprobe nvidia_peermem` on the host (`efa_nv_peermem` for EFA), or use NVIDIA's "
        "open kernel modules on Linux 5.12 or later",
    )


def _explain_absence(system: System) -> Finding:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return Finding("gpu", "skip", f"CUDA sees none, with CUDA_VISIBLE_DEVICES={visible!r}")
    if os.path.exists(system.dev / "nvidiactl"):
        return Finding(
            "gpu",
            "warn",
            "NVIDIA's kernel driver is here, but CUDA sees no GPU",
            "check that `nvidia-smi` works. A container needs `compute` in "
            "NVIDIA_DRIVER_CAPABILITIES",
        )
    return Finding("gpu", "skip", "CUDA sees none")
