"""The services on the coordinator's port."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from weightwire.addresses import Address
from weightwire.protocol.routes import Service


class Mount(NamedTuple):
    service: Service
    rules: object
    permits: object | None
    """What each call needs under the `access` setting. `None` lets every token do all."""
    is_open: bool = False
    """It needs no token."""


class Extension(Protocol):
    """More services, on the same store."""

    @property
    def mounts(self) -> Sequence[Mount]: ...

    def start(self, address: Address) -> None:
        """Once the coordinator answers there. Until then it holds nothing that needs closing."""

    def close(self) -> None:
        """While the coordinator still answers."""
