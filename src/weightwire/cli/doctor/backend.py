"""NIXL's backend, and the variables that can keep UCX from RDMA or from CUDA."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence

from weightwire.cli.doctor.finding import Finding
from weightwire.errors import first_few
from weightwire.fabric.rdma.nics import Port
from weightwire.fabric.rdma.ucx_devices import entry_matches, ucx_net_devices

_Transports = Mapping[str, tuple[str, ...]]

# UCX's transports that can read remote memory, or handle a GPU's, each with its aliases.
_RDMA = {
    "rc_verbs": ("ib", "rc", "rc_v"),
    "rc_mlx5": ("ib", "rc", "rc_x"),
    "dc_mlx5": ("ib", "dc", "dc_x"),
}
_EFA = {"srd": ("ib",)}
_CUDA = {"cuda_copy": ("cuda",)}
_CUDA_IPC = {"cuda_ipc": ("cuda",)}


def check_backend(setting: str, ports: Sequence[Port], has_gpus: bool) -> list[Finding]:
    usable = [port for port in ports if not port.left_out]
    on_efa = bool(usable) and all(port.is_efa for port in usable)
    fitting = "LIBFABRIC" if on_efa else "UCX"
    backend = fitting if setting == "auto" else setting
    problems = []
    if usable and backend != fitting:
        detail = f"The backend is {backend}, but {usable[0].link_layer} ports want {fitting}"
        problems.append((detail, "set WEIGHTWIRE_NIXL_BACKEND=auto, on both ends"))
    if backend == "UCX":
        problems += _transport_problems((_EFA if on_efa else _RDMA) if usable else {}, has_gpus)
        problems += _device_problems(ports)
    found = [Finding("nixl backend", "warn", detail, fix) for detail, fix in problems]
    return found or [Finding("nixl backend", "ok", backend)]


def _transport_problems(rdma: _Transports, has_gpus: bool) -> Iterator[tuple[str, str]]:
    value = os.environ.get("UCX_TLS", "all")
    said = f"UCX_TLS={value!r} rules out"
    if rdma and not _allows_any(value, rdma):
        yield f"{said} RDMA", f"unset it, or allow `{'srd' if rdma is _EFA else 'rc'}` in it"
    if has_gpus and not _allows_any(value, _CUDA):
        yield f"{said} GPU memory, so NIXL will not start", "unset it, or allow `cuda` in it"
    elif has_gpus and not _allows_any(value, _CUDA_IPC):
        yield f"{said} direct copies between this machine's GPUs", "allow `cuda_ipc` in it"


def _allows_any(value: str, transports: _Transports) -> bool:
    listed = set(value.removeprefix("^").split(","))
    return "all" in listed or any(
        bool(listed & {name, f"\\{name}", *aliases}) != value.startswith("^")
        for name, aliases in transports.items()
    )


def _device_problems(ports: Sequence[Port]) -> Iterator[tuple[str, str]]:
    wishes = ucx_net_devices()
    names = [*map(str, ports), *(name for _, name in socket.if_nameindex())]
    fix = f"unset it, or list some of {first_few(names)}, with commas and no spaces"
    if unknown := [e for e in wishes.entries if not any(entry_matches(e, n) for n in names)]:
        yield f"UCX_NET_DEVICES names {first_few(list(map(repr, unknown)))}, not found here", fix
    elif not any(map(wishes.allows, names)):
        yield "UCX_NET_DEVICES allows no device", fix
