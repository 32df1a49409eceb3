"""Who reads from whom. Pure: the coordinator, every reader and the simulator run this same code.

- A reader reads only from complete holders, and from readers of the same manifest with a smaller
  key. Keys never change, so there is no cycle, however stale anybody's view is.
- A reader has `FEEDS` feeds, and a link carries as many at full rate. Filling free feeds first
  makes a chain, which is best for a few dozen readers.
- Past `MAX_DEPTH` a shallow holder takes a fifth feed instead. That costs a quarter more time, once
  and for all, and then the depth grows with the logarithm of the readers.
- A reader that is nearer to a source than that source's present reader steps in between them, if
  the other has only just begun. So one copy enters a rack, in whatever order its readers join.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from weightwire.addresses import is_private_to_host
from weightwire.fabric.selectors import Prospect, selector_named
from weightwire.fabric.topology import distance
from weightwire.protocol.coordinator_pb2 import Holder

FEEDS = 4
MAX_DEPTH = 32

Picks = dict[str, int]
"""How many of a reader's feeds each holder supplies."""

# On the scale of the selectors' costs.
_EXTRA_FEED = 2.0
_TOO_DEEP = 2.4
_PER_HOP = 0.01
_PER_HOP_TOO_DEEP = 0.06
_SUSPECT = 10.0

_JUST_BEGUN = 1 / 8  # A reader that steps in starts from nothing, and the other must wait for it.


class Seat(NamedTuple):
    key: tuple[int, ...]
    picks: Picks
    moved: dict[str, Picks]  # New picks for the readers that it stepped in front of.


def is_complete(member: Holder) -> bool:
    return not member.HasField("reading")


def may_read(reader: Holder, source: Holder) -> bool:
    """A reader with no key yet is about to get one that follows all its sources'."""
    if is_complete(source):
        return True
    ours, theirs = tuple(reader.reading.key), tuple(source.reading.key)
    return (
        bool(source.transports and theirs)
        and source.manifest == reader.manifest
        and (theirs < ours or not ours)
        and source.id != reader.id
    )


def suffices(reader: Holder, source: Holder) -> bool:
    """Whether its listing alone shows that a source can supply all that a reader wants."""
    if source.network != reader.network and (
        not source.address or is_private_to_host(source.address)
    ):
        return False
    if source.HasField("rank"):  # Only all of them together show what the version is.
        return False
    if reader.has_delta and not source.has_delta:  # All from here would take longer than that.
        return False
    if is_complete(source):
        return source.whole or source.manifest == reader.manifest != b""
    return may_read(reader, source)


def _measure_from(reader: Holder) -> Callable[[Holder], int]:
    place, levels, machine = dict(reader.place), tuple(reader.reading.levels), reader.machine
    return lambda source: distance(place, source.place, levels, source.machine == machine)


class Swarm:
    """The holders and readers of one version, as somebody last saw them."""

    def __init__(self, members: Iterable[Holder]) -> None:
        self.members = {member.id: member for member in members}

    def seat(self, reader: Holder, ticket: int) -> Seat:
        """Place a newcomer. Its `ticket` is positive, and larger than all before it."""
        if picks := dict(reader.reading.sources):
            return Seat((ticket,), picks, {})
        picks = self.choose(reader, FEEDS, reader.reading.avoided)
        latest = max((tuple(self.members[source].reading.key) for source in picks), default=())
        key = (*latest, -ticket)  # Directly after its last source.
        displaced = [
            other
            for source, count in picks.items()
            if self._feeds_from(source) + count > FEEDS
            for other in self._readers_of[source]
            if self._can_step_before(reader, other, self.members[source])
            and key < tuple(other.reading.key)
        ]
        if not displaced:
            return Seat((ticket,), picks, {})
        swarm, moved = self._with(reader, key, picks), {}
        for other in {other.id: other for other in displaced}.values():
            kept = {s: n for s, n in other.reading.sources.items() if s not in picks}
            moved[other.id] = swarm._fill_up(other, kept, other.reading.avoided)
            swarm = swarm._with(other, tuple(other.reading.key), moved[other.id])
        return Seat(key, picks, moved)

    def may_move(self, reader: Holder) -> bool:
        """Whether any newcomer could step in front of it."""
        sources = filter(None, map(self.members.get, reader.reading.sources))
        return not reader.transports or any(map(_measure_from(reader), sources))

    def repair(self, reader: Holder, picks: Picks, shunned: Collection[str]) -> Picks:
        """Replace the shunned. A lost relay's own sources come first: it no longer uses them."""
        kept: Counter[str] = Counter()
        for source, count in sorted(picks.items()):
            heirs = self._heirs(reader, source, shunned)
            kept.update(heirs[feed % len(heirs)] for feed in range(count if heirs else 0))
        return self._fill_up(reader, dict(kept), shunned)

    def choose(
        self,
        reader: Holder,
        count: int,
        shunned: Collection[str],
        among: Iterable[Holder] | None = None,
        kept: Mapping[str, int] | None = None,
    ) -> Picks:
        """Sources for `count` more feeds. By default among those who have all that it wants."""
        if among is None:
            among = (m for m in self.members.values() if suffices(reader, m))
        measure = _measure_from(reader)
        select = selector_named(reader.reading.selector)
        below, suspects = self._heights.get(reader.id, 0), self._suspects

        def cost(prospect: Prospect, used: int) -> float:
            depth = self._depths[prospect.source.id]
            excess = depth + 1 + below - MAX_DEPTH
            return (
                select(prospect._replace(use=min(used / FEEDS, 1)))
                + _EXTRA_FEED * max(used + 1 - FEEDS, 0)
                + _PER_HOP * depth
                + (_TOO_DEEP + _PER_HOP_TOO_DEEP * excess if depth and excess > 0 else 0)
                + _SUSPECT * (prospect.source.id in suspects)
            )

        candidates = [(s, measure(s)) for s in among if s.id not in shunned]
        # Where a relay is already bringing a copy in, nobody else fetches one from further away.
        relays = (far for s, far in candidates if not (is_complete(s) or s.id in suspects))
        reach, offers = min(relays, default=math.inf), []
        for source, far in (candidate for candidate in candidates if candidate[1] <= reach):
            used, takes_over = (kept or {}).get(source.id, 0), False
            for other in self._readers_of[source.id]:
                if self._yields(other, reader, source, far):
                    takes_over |= _just_begun(other)
                elif other.id != reader.id:
                    used += other.reading.sources[source.id]
            prospect = Prospect(reader, source, far, 0, takes_over)
            offers.append((cost(prospect, used), source.id, used, prospect))
        heapq.heapify(offers)
        picks: Counter[str] = Counter()
        for _ in range(count if offers else 0):
            _, best, used, prospect = offers[0]
            picks[best] += 1
            heapq.heapreplace(offers, (cost(prospect, used + 1), best, used + 1, prospect))
        return dict(picks)

    def _fill_up(self, reader: Holder, kept: Picks, shunned: Collection[str]) -> Picks:
        if (count := FEEDS - sum(kept.values())) <= 0:
            return kept
        return dict(Counter(kept) + Counter(self.choose(reader, count, shunned, kept=kept)))

    def _heirs(self, reader: Holder, source: str, shunned: Collection[str]) -> list[str]:
        heirs, queue, seen = [], [source], {source}
        for name in queue:
            if (member := self.members.get(name)) is None:
                continue
            if name not in shunned and suffices(reader, member):
                heirs.append(name)
            else:
                queue += sorted(member.reading.sources.keys() - seen)
                seen.update(queue)
        return heirs

    def _yields(self, other: Holder, reader: Holder, source: Holder, far: int) -> bool:
        """Whether a newcomer should use `source` in spite of `other`: stepping in, or sharing."""
        if reader.reading.key or not reader.transports or other.manifest != reader.manifest:
            return False
        if not other.transports:  # It would be the end of the chain.
            return _just_begun(other)
        return _measure_from(other)(source) > far

    def _can_step_before(self, reader: Holder, other: Holder, source: Holder) -> bool:
        far = _measure_from(reader)(source)
        return _just_begun(other) and self._yields(other, reader, source, far)

    def _feeds_from(self, source: str) -> int:
        return sum(other.reading.sources[source] for other in self._readers_of[source])

    def _with(self, reader: Holder, key: tuple[int, ...], picks: Picks) -> "Swarm":
        return Swarm([*self.members.values(), seated(reader, key, picks)])

    @cached_property
    def _readers(self) -> list[Holder]:
        readers = (member for member in self.members.values() if not is_complete(member))
        return sorted(readers, key=lambda reader: tuple(reader.reading.key))

    @cached_property
    def _suspects(self) -> set[str]:
        """The dead stay listed for a lease, but their readers know at once."""
        return {name for reader in self._readers for name in reader.reading.avoided}

    @cached_property
    def _readers_of(self) -> defaultdict[str, list[Holder]]:
        readers = defaultdict(list)
        for reader in self._readers:
            if reader.id not in self._suspects:
                for source in reader.reading.sources:
                    readers[source].append(reader)
        return readers

    @cached_property
    def _depths(self) -> dict[str, int]:
        """The longest way from a complete holder."""
        depths = dict.fromkeys(self.members, 0)
        for reader in self._readers:
            above = (depths.get(source, 0) for source in reader.reading.sources)
            depths[reader.id] = 1 + max(above, default=0)
        return depths

    @cached_property
    def _heights(self) -> dict[str, int]:
        """The longest way to a reader that feeds nobody."""
        heights: dict[str, int] = {}
        for reader in reversed(self._readers):
            for source in reader.reading.sources:
                heights[source] = max(heights.get(source, 0), heights.get(reader.id, 0) + 1)
        return heights


def seated(reader: Holder, key: Iterable[int], picks: Picks) -> Holder:
    copy = Holder()
    copy.CopyFrom(reader)
    copy.reading.key[:] = key
    copy.reading.sources.clear()
    copy.reading.sources.update(picks)
    return copy


def _just_begun(reader: Holder) -> bool:
    return reader.reading.verified_bytes <= _JUST_BEGUN * reader.nbytes
