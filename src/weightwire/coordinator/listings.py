"""What the directory's listings say to people, through `status` and the page."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from weightwire.protocol.coordinator_pb2 import Holder, Version


class Transfer(NamedTuple):
    reader: Holder
    sources: list[tuple[int | None, int]]
    """Each one's position in `members_of`, and its feeds.

    `None` is a holder that is being drained or released: it still feeds its readers, unlisted.
    """


def members_of(version: Version) -> list[Holder]:
    """The holders, and then the readers in order, so that each comes after all its sources."""
    return [*version.holders, *sorted(version.readers, key=lambda r: tuple(r.reading.key))]


def transfers_among(members: Sequence[Holder]) -> list[Transfer]:
    positions = {member.id: at for at, member in enumerate(members)}
    return [
        Transfer(member, [(positions.get(s), n) for s, n in sorted(member.reading.sources.items())])
        for member in members
        if member.HasField("reading")
    ]


def load_of(holder: Holder) -> float | None:
    return holder.load if holder.HasField("load") else None


def rank_of(holder: Holder) -> int | None:
    return holder.rank.number if holder.HasField("rank") else None


def levels_of(place: Mapping[str, str], levels: Sequence[str]) -> list[str]:
    """Broadest first. Those that only the holder knows come last."""
    return [*(level for level in levels if level in place), *sorted(place.keys() - levels)]


def show_place(place: Mapping[str, str], levels: Sequence[str]) -> str:
    return ",".join(f"{level}={place[level]}" for level in levels_of(place, levels))
