"""What the verbs tell their caller."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from weightwire.errors import TransferFailed, WeightwireError, first_few
from weightwire.layout.manifest import Manifest
from weightwire.protocol.coordinator_pb2 import Name, Version
from weightwire.protocol.names import decode_metadata
from weightwire.telemetry import Operation, Stage, format_bytes, printable
from weightwire.telemetry.vocabulary import Verb

_Kinds = tuple[type[WeightwireError], ...]


@dataclass(frozen=True)
class SourceReport:
    address: str
    transport: str  # "tcp", "local", "nixl" or "storage".
    nbytes: int
    name: str  # The holder's `name` setting, or "storage".

    def __str__(self) -> str:
        who = self.address if self.transport == "storage" else f"{self.name} at {self.address}"
        return f"{who} ({self.transport}, {format_bytes(self.nbytes)})"


@dataclass(frozen=True)
class Report:
    nbytes: int
    """The size of the tensors, with tied ones counted once."""
    wire_bytes: int
    """The bytes of tensors that arrived from sources."""
    seconds: float
    stages: Mapping[str, float]
    """Seconds by stage, with the same keys for every verb. They add up to `seconds`."""
    sources: tuple[SourceReport, ...] = ()
    fallbacks: tuple[str, ...] = ()
    """Each better source or transport that was passed over, and why."""
    checked: bool = True
    """False if the bytes began at a ModelExpress source that gave no digests to compare with."""

    def __str__(self) -> str:
        text = f"{format_bytes(self.nbytes)} in {self.seconds:.3f} s"
        if self.sources:
            origins = ", ".join(map(str, self.sources))
            text += f" at {format_bytes(self.wire_bytes / self.seconds)}/s from {origins}"
        unchecked = () if self.checked else ("unchecked, as their first source has no digests",)
        return printable("; ".join((text, *unchecked, *self.fallbacks)))


@dataclass(frozen=True)
class VersionInfo:
    model: str
    version: str
    complete: bool
    holders: int
    nbytes: int
    variants: tuple[str, ...]
    metadata: Mapping[str, Any]
    tensors: Mapping[str, tuple[tuple[int, ...], str]]
    """Name to (shape, dtype as torch spells it). Only `describe` and `resolve` fill it."""

    def __repr__(self) -> str:
        return (
            f"VersionInfo(model={self.model!r}, version={self.version!r}, holders={self.holders}, "
            f"nbytes={self.nbytes})"
        )


def operation(verb: Verb, first: Stage, name: Name) -> Operation:
    variant = {"variant": name.variant} if name.variant else {}
    return Operation(verb, first, model=name.model, version=name.version, **variant)


def facts_of(report: Report) -> dict[str, Any]:
    """For the operation's log line and span."""
    lists = {"sources": list(map(str, report.sources)), "fallbacks": list(report.fallbacks)}
    texts = {key: first_few(items, separator="; ") for key, items in lists.items() if items}
    return {"nbytes": report.nbytes, "wire_bytes": report.wire_bytes, **texts}


@contextmanager
def failing_loudly(is_dirty: Callable[[], bool], *, plainly: _Kinds = ()) -> Iterator[None]:
    """Around writes to the caller's tensors: every failure then says what became of them.

    Errors of the kinds in `plainly` stay as they are, for as long as nothing has been written.
    """
    try:
        yield
    except (WeightwireError, OSError, MemoryError, RuntimeError) as error:  # CUDA raises the last.
        if isinstance(error, plainly) and not is_dirty():
            raise
        state = "is partly written: pull again before using it" if is_dirty() else "is unchanged"
        cause = None if isinstance(error, WeightwireError) else error
        raise TransferFailed(f"{error}. The destination {state}", is_dirty()) from cause


def version_info(version: Version, catalog: Manifest | None = None) -> VersionInfo:
    record = version.record
    return VersionInfo(
        model=record.name.model,
        version=record.name.version,
        complete=not version.missing_ranks,
        holders=len(version.holders) + version.omitted,
        nbytes=record.nbytes if catalog is None else catalog.nbytes,
        variants=tuple(version.variants),
        metadata=decode_metadata(record.metadata_json),
        tensors={}
        if catalog is None
        else {n: catalog.tensor(r) for n, r in catalog.row_of.items()},
    )
