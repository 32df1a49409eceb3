"""The directory as `status` shows it: tables for people, and JSON for scripts."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from weightwire.cli.output import say, say_table
from weightwire.coordinator.listings import (
    load_of,
    members_of,
    rank_of,
    show_place,
    transfers_among,
)
from weightwire.protocol.coordinator_pb2 import Holder, Version
from weightwire.protocol.names import decode_metadata, show_ranks
from weightwire.telemetry import format_bytes


def say_tables(versions: Sequence[Version], levels: Sequence[str]) -> None:
    holders = [["MODEL", "VERSION", "SIZE", "HOLDER", "ADDRESS", "TRANSPORTS", "LOAD", "PLACE"]]
    readers = [["MODEL", "VERSION", "READER", "PROGRESS", "FROM", "PLACE"]]
    for version in versions:
        name = version.record.name
        start = [name.model, f"{name.version} ({name.variant})" if name.variant else name.version]
        size = format_bytes(version.record.nbytes)
        size += " (unchecked)" if version.record.unchecked else ""
        if version.missing_ranks:
            size = f"lacks {show_ranks(version.missing_ranks)}"
        for holder in version.holders:
            load = f"{holder.load:.0%}" if holder.HasField("load") else "unknown"
            ways = [holder.address, ",".join(holder.transports)]
            rank = f" (rank {holder.rank.number})" if holder.HasField("rank") else ""
            place = show_place(holder.place, levels)
            holders.append([*start, size, holder.name + rank, *ways, load, place])
        if not version.holders:
            holders.append([*start, size, "none", "", "", "", ""])
        for reader, names in _transfers(version):
            done = f"{format_bytes(reader.reading.verified_bytes)} of {format_bytes(reader.nbytes)}"
            sources = ",".join(names) or "-"
            readers.append([*start, reader.name, done, sources, show_place(reader.place, levels)])
    say_table(holders)
    if len(readers) > 1:
        say("")
        say_table(readers)


def as_json(version: Version) -> dict[str, object]:
    record = version.record
    completed = datetime.fromtimestamp(record.stamp / 1e9, UTC)
    return {
        "model": record.name.model,
        "version": record.name.version,
        "variant": record.name.variant,
        "nbytes": record.nbytes,
        "checked": not record.unchecked,
        "completed": None if version.missing_ranks else completed.isoformat(),
        "missing_ranks": list(version.missing_ranks),
        "metadata": decode_metadata(record.metadata_json),
        "holders": [
            _listing(holder) | {"load": load_of(holder), "rank": rank_of(holder)}
            for holder in version.holders
        ],
        "transfers": [
            _listing(reader) | {"verified_bytes": reader.reading.verified_bytes, "sources": names}
            for reader, names in _transfers(version)
        ],
    }


def _listing(holder: Holder) -> dict[str, object]:
    return {
        "name": holder.name,
        "address": holder.address,
        "transports": list(holder.transports),
        "nbytes": holder.nbytes,
        "place": dict(holder.place),
    }


def _transfers(version: Version) -> Iterator[tuple[Holder, list[str]]]:
    members = members_of(version)
    for reader, sources in transfers_among(members):
        yield reader, sorted("(unlisted)" if at is None else members[at].name for at, _ in sources)
