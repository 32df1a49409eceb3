"""The contract of a vault: a folder or a bucket's prefix that can be written as well as read.

A file appears whole or not at all, whenever its writer dies, and is then seen by every listing.
Names are relative, with slashes between parts of lower-case letters, digits, `.`, `_` and `-`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

from weightwire.storage.base import File, Stream
from weightwire.storage.retrier import Retrier


class Entry(NamedTuple):
    file: File
    modified: float  # Seconds since 1970, by the store's clock.


class Vault(ABC):
    """For any thread. It remembers nothing of its files. Every failure is a `WeightwireError`."""

    uri: str
    remote: bool
    latency: float = 0.0

    @abstractmethod
    def list(self, folder: str, retrier: Retrier) -> list[Entry]:
        """The files at any depth, under their full names. "" is all. An absent folder has none."""

    @abstractmethod
    def folders(self, retrier: Retrier) -> "tuple[str, ...]":
        """The names of those at the top."""

    @abstractmethod
    def get(self, name: str, max_bytes: int, retrier: Retrier) -> bytes | None:
        """`None` if it is absent. A larger one is an `InvalidInput`, and is not read."""

    @abstractmethod
    def find(self, name: str, retrier: Retrier) -> File | None: ...

    @abstractmethod
    def reading(
        self, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        """As `Place.reading`. It raises `Unavailable` if the file has changed or gone."""

    @abstractmethod
    def put(
        self, name: str, chunks: Iterable[bytes | memoryview], most: int, retrier: Retrier
    ) -> None:
        """Write or replace a file of up to `most` bytes. A chunk may change once the next is taken.

        What `chunks` raises passes through, and leaves no file.
        """

    @abstractmethod
    def create(self, name: str, data: bytes, retrier: Retrier) -> bool:
        """Write a file only if it is absent, atomically. Says whether it has these bytes now."""

    @abstractmethod
    def delete(self, names: Iterable[str], retrier: Retrier) -> None:
        """Those that are absent are no error."""

    def close(self) -> None:  # noqa: B027
        """Let go of idle connections. It can still be used afterwards."""
