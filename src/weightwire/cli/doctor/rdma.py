"""The RDMA ports, and the limit on the memory that can be registered with them."""

from collections import defaultdict
from collections.abc import Sequence

from weightwire.cli.doctor.finding import Finding
from weightwire.cli.doctor.system import CAP_IPC_LOCK, System
from weightwire.errors import first_few
from weightwire.fabric.rdma import nics
from weightwire.fabric.rdma.nics import Port
from weightwire.telemetry import format_bytes

# The ports that come nearest to working are first: a pod also sees those that are not its own.
_FIXES = {
    nics.NOT_ALLOWED: "unset UCX_NET_DEVICES, or name RDMA ports in it",
    nics.NOT_PINNED: "unset MX_RDMA_NIC_PIN, or name this machine's RDMA ports in it",
    nics.NO_ADDRESS: "give its network interface an IP address in this network namespace",
    nics.DOWN: "check the cable and `rdma link`. InfiniBand also needs a subnet manager",
    nics.NO_ACCESS: "let this user read and write /dev/infiniband/uverbs*",
    nics.NOT_GIVEN: "pass /dev/infiniband to the container: `--device /dev/infiniband` in Docker, "
    "or an RDMA resource in Kubernetes",
    nics.NO_DRIVER: "run `modprobe ib_uverbs` on the host",
}


def check_ports(ports: Sequence[Port]) -> Finding:
    if not ports:
        return Finding("rdma", "skip", "There is no RDMA port, so other machines are read over tcp")
    by_reason, by_kind = defaultdict(list), defaultdict(list)
    for port in ports:
        if port.left_out:
            by_reason[port.left_out].append(str(port))
        else:
            by_kind[f"{port.link_layer}, {port.gigabits:g} Gb/s"].append(str(port))
    parts = [f"{', '.join(names)} ({kind})" for kind, names in by_kind.items()]
    unused = [f"not {first_few(names)} ({why})" for why, names in by_reason.items()]
    if parts:
        return Finding("rdma", "ok", f"Transfers can use {'; '.join(parts + unused)}")
    fix = next(fix for why, fix in _FIXES.items() if why in by_reason)
    return Finding("rdma", "warn", f"No port can be used: {'; '.join(unused)}", fix)


def check_locked_memory(system: System, has_ports: bool) -> Finding:
    if not has_ports:
        return Finding("locked memory", "skip", "Only RDMA needs it")
    limit = system.field("self/limits", "Max locked memory")
    if not limit:
        return Finding("locked memory", "skip", "/proc does not show the limit")
    total = system.field("meminfo", "MemTotal")
    if limit == "unlimited" or (total and int(limit) >= int(total) * 1024):
        return Finding("locked memory", "ok", "All memory can be registered")
    # The kernel asks for the capability in the host's user namespace, not a rootless container's.
    if system.has_capability(CAP_IPC_LOCK) and not system.in_user_namespace():
        return Finding("locked memory", "ok", "CAP_IPC_LOCK lifts the limit")
    return Finding(
        "locked memory",
        "warn",
        f"RDMA can register only {format_bytes(int(limit))}, and larger weights fall back to tcp",
        "run `ulimit -l unlimited`, or use `--ulimit memlock=-1` in Docker, the IPC_LOCK "
        "capability in Kubernetes, or `LimitMEMLOCK=infinity` in systemd",
    )
