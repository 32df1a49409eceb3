"""What each command knows of its host: what it tells the other, and what it tells its processes."""

import dataclasses
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from weightwire.cli.pair.link import Link, PairError
from weightwire.cli.worker import Worker
from weightwire.client import Client, connect
from weightwire.errors import InvalidInput
from weightwire.fabric.machine import has_rdma, network_id
from weightwire.settings import Settings
from weightwire.transport.nixl_library import installed_package


@dataclass(frozen=True)
class Host:
    ip: str
    device: str
    network: str
    nixl: bool
    rdma: bool

    @classmethod
    def this(cls, ip: str, device: str, settings: Settings) -> "Host":
        nixl = installed_package() is not None and not settings.requires_tls
        return cls(ip, device, network_id(), nixl, has_rdma())


@dataclass(frozen=True)
class Site:
    server: str
    ip: str
    other_ip: str
    device: str
    insecure: bool
    folder: str

    def settings(self) -> Settings:
        return Settings.gather({"insecure": self.insecure})

    def connect(self, transport: str, **more: Any) -> Client:
        return connect(
            self.server, host=self.ip, port=0, transport=transport, insecure=self.insecure, **more
        )


class Servant:
    """The object in a role's process."""

    def __init__(self, **site: Any) -> None:
        self._site = Site(**site)

    def ping(self) -> None:
        pass


@dataclass(frozen=True)
class Role:
    """A kind of process, and all that the other host may ask of it."""

    name: str
    target: str
    calls: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    def allows(self, method: str) -> bool:
        return method == "ping" or method in self.calls

    def start(self, site: Site) -> Worker:
        return Worker(self.target, env=self.env, arguments=dataclasses.asdict(site))


def introduce(link: Link, command: str, device: str, settings: Settings) -> tuple[Host, Host]:
    """This host, and the other."""
    here = Host.this(link.our_ip, device, settings)
    link.send("hello", command, here.device, here.network, here.nixl, here.rdma)
    match link.receive(settings.timeout):
        case ["hello", str(theirs), str(its_device), str(network), bool(nixl), bool(rdma)]:
            if theirs != command:
                cause = f"{link.their_ip} runs {theirs!r}, and {link.our_ip} {command!r}"
                raise PairError(cause, "run the same command on both hosts")
            return here, Host(link.their_ip, its_device, network, nixl, rdma)
    raise link.confused()


def require_device(name: str) -> None:
    if name == "cpu":
        return
    if importlib.util.find_spec("torch") is None:
        raise InvalidInput(f"--device {name!r} needs torch: install the `torch` extra")
    import torch

    try:
        device = torch.device(name)
        count = torch.get_device_module(device).device_count()
    except (RuntimeError, AttributeError):  # Not a device, or one that holds no tensors.
        raise InvalidInput(
            f"--device {name!r} is invalid: expected cpu, cuda, xpu, or one such as cuda:1"
        ) from None
    if not 0 <= (device.index or 0) < count:
        raise InvalidInput(
            f"There is no device {name!r}, as torch sees {count} of that kind: "
            "name one that it sees, or cpu"
        )
