"""The archive, or another system's processes, as a version's origin. They come after every peer."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from weightwire.errors import Unavailable
from weightwire.layout.manifest import Manifest
from weightwire.protocol.coordinator_pb2 import Rank, Record
from weightwire.telemetry import printable
from weightwire.transfer.reading.source import Source
from weightwire.transport.channel import LinkError


class Outsider(Source, Protocol):
    rank: Rank | None  # For one of several, whose bytes must agree where they overlap.

    @property
    def extra_bytes(self) -> int:
        """What it has read besides the bytes that were asked for."""


class Part(NamedTuple):
    manifest: Manifest
    ways: Sequence[tuple[str, Callable[[str], Outsider]]]
    """Whom to try, in order, and how to open each for a kind of digest. Each may fail once."""


class Outside(ABC):
    """Its record's content id must change whenever its bytes may have."""

    record: Record
    catalog: Manifest
    parts: Sequence[Part]
    stands_alone = False
    """No peer is looked for."""

    @abstractmethod
    def confirm(self) -> None:
        """Raises `LinkError` unless its bytes have stood still from the start until now."""


class Outsiders:
    """Those that one pull has open. A pull with no `Outside` has none."""

    def __init__(self, outside: Outside | None, received: Counter[tuple[str, str, str]]) -> None:
        self.failures: list[str] = []
        self.has_given_up = False
        self.catalog = outside.catalog if outside else None
        self._outside, self._received = outside, received
        self._parts = outside.parts if outside else ()
        self._ways = [list(part.ways) for part in self._parts]
        self._open: dict[int, Outsider] = {}

    @property
    def sources(self) -> list[Source]:
        return list(self._open.values())

    @property
    def ranks(self) -> dict[Source, Rank]:
        return {each: each.rank for each in self._open.values() if each.rank is not None}

    def open(self, may_help: Callable[[Manifest], bool], digest_kind: str) -> bool:
        """Returns whether that gave anything new."""
        before = len(self._open)
        for number, part in enumerate(self._parts):
            while number not in self._open and self._ways[number] and may_help(part.manifest):
                try:
                    self._open[number] = self._ways[number][0][1](digest_kind)
                except LinkError as error:
                    self._note(number, error)
        return len(self._open) > before

    def drop(self, source: Source, error: LinkError | None) -> None:
        number = next(number for number, each in self._open.items() if each is source)
        if extra := self._open.pop(number).extra_bytes:
            self._received[source.address, source.transport, source.name] += extra
        source.close()
        if error is not None:
            self._note(number, error)

    def confirm(self) -> None:
        """Whoever supplied the bytes: a relay passes them on before it can confirm them."""
        try:
            if self._outside is not None:
                self._outside.confirm()
        except LinkError as error:
            raise Unavailable(f"The source may have changed meanwhile, as {error}") from None

    def close(self) -> None:
        for source in self.sources:
            self.drop(source, None)

    def _note(self, number: int, error: LinkError) -> None:
        ways = self._ways[number]
        who, _ = ways.pop(0)
        if error.lasting:
            ways[:] = [way for way in ways if way[0] != who]
        self.has_given_up |= not ways
        if (failure := printable(f"{who} was passed over: {error}")) not in self.failures:
            self.failures.append(failure)
