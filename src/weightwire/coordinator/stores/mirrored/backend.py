"""What a server must offer: named objects, conditional writes, and their changes in one order."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

from weightwire.coordinator.stores.base import StoreError

FORMAT_VERSION = 1

ENTRY, PULSE, PART = "entry", "pulse", "part"
"""An object's name is one of these roles, a dash, and an id."""

REQUEST_SECONDS = 5.0


class Misconfigured(StoreError):
    """Waiting will not help."""


class Change(NamedTuple):
    name: str
    position: int  # Grows with every change to any object.
    data: bytes | None  # `None` once it is deleted.


class Listing(NamedTuple):
    objects: Sequence[Change]
    position: int


class Backend(Protocol):
    """Each method has a deadline, raises only `StoreError`, and never sends a write twice."""

    pulse_seconds: float
    max_packed_bytes: int

    def follow(self) -> Generator[Listing | Change | None, None, None]:
        """Every change to entries and pulses, once and in order, or a listing in place of some.

        It goes on from where the last call ended. `None` says only that it is listening.
        """

    def write(self, name: str, data: bytes | None, over: int | None) -> bool:
        """Only if the object is at the position `over`. That is 0 for none, or `None` for any."""

    def read_part(self, name: str) -> bytes | None: ...

    def list_parts(self) -> Sequence[str]: ...

    def now(self) -> float:
        """A time that all coordinators agree on, to within minutes."""

    def close(self) -> None: ...


def role_of(name: str) -> str:
    return name.partition("-")[0]


def check_format(version: int, place: str) -> None:
    if version > FORMAT_VERSION:
        raise Misconfigured(
            f"{place} has records that a later weightwire wrote, in format {version}: upgrade "
            "this coordinator, or give it a store of its own"
        )
