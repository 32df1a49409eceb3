"""The services on the coordinator's port, and who may call them."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from weightwire.addresses import Address
from weightwire.protocol import auth
from weightwire.protocol.routes import Service


class Access(Enum):
    PROOF = auto()  # The proof that our clients send in place of the token.
    BEARER = auto()  # That, or the token itself in an `authorization` header.
    OPEN = auto()


class Mount(NamedTuple):
    service: Service
    rules: object
    access: Access


class Extension(Protocol):
    """More services, on the same store."""

    @property
    def mounts(self) -> Sequence[Mount]: ...

    def start(self, address: Address) -> None:
        """Once the coordinator answers there. Until then it holds nothing that needs closing."""

    def close(self) -> None:
        """While the coordinator still answers."""


class Door:
    def __init__(self, token: str) -> None:
        self._token = token.encode(errors="surrogateescape")
        self._proof = auth.coordinator_proof(token).encode()

    def admits(self, access: Access, headers: Iterable[tuple[str, str | bytes]]) -> bool:
        if not self._token or access is Access.OPEN:
            return True
        given = {name: str(value).encode(errors="replace") for name, value in headers}
        if auth.matches(given.get(auth.COORDINATOR_HEADER, b""), self._proof):
            return True
        scheme, _, token = given.get("authorization", b"").partition(b" ")
        is_bearer = access is Access.BEARER and scheme.lower() == b"bearer"
        return is_bearer and auth.matches(token.strip(), self._token)
