"""Who reads from whom. Pure: the coordinator, every reader and the simulator run this same code.

- A reader reads only from complete holders, and from readers of the same manifest with a smaller
  key. Keys never change, so there is no cycle, however stale anybody's view is.
- A reader has `FEEDS` feeds, and a link carries as many at full rate. Filling free feeds first
  makes a chain, which is best for a few dozen readers.
- Past `MAX_DEPTH` a shallow holder takes a fifth feed instead. That costs a quarter more time, once
  and for all, and then the depth grows with the logarithm of the readers.
- A reader that is nearer to a source than that source's present reader steps in between them, if
  the other has only just begun. So one copy enters a rack, in whatever order its readers join.
- That pushes other racks down. So once racks need fifth feeds at all, the swarm is *crowded*, and
  everybody takes the shallowest. A newcomer that is past `MAX_DEPTH` even so has its rack's *entry*
  lifted: the reader that brings the copy in.
- An entry can be lifted only to racks with earlier keys. So a rack's keys stay together: each is
  its entry's, followed by a distance and a ticket. All this holds for every level of the topology.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from weightwire.addresses import is_private_to_host
from weightwire.fabric.selectors import Floats, Prospects, selector_named
from weightwire.fabric.swarm_index import Key, Kind, SwarmIndex
from weightwire.fabric.swarm_members import distance_to, is_complete, just_begun, yields_within
from weightwire.layout.columns import Bools, Ints
from weightwire.protocol.coordinator_pb2 import Holder

FEEDS = 4
MAX_DEPTH = 32

Picks = dict[str, int]
"""How many of a reader's feeds each holder supplies."""

# On the scale of the selectors' costs.
_EXTRA_FEED = 2.0
_TOO_DEEP = 0.4  # Beyond the price of a fifth feed, which it then gives for nothing.
_PER_HOP = 0.01
_PER_HOP_TOO_DEEP = 0.06
_SUSPECT = 10.0

_MANY_CANDIDATES = 128  # From here it pays to price one feed from each before the others.


class Seat(NamedTuple):
    key: Key
    picks: Picks
    moved: dict[str, Picks]  # New picks for those that it stepped in front of, or had lifted.


def may_read(reader: Holder, source: Holder) -> bool:
    """A reader with no key yet is about to get one that follows all its sources'."""
    if is_complete(source):
        return True
    ours, theirs = reader.reading.key[:], source.reading.key[:]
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


def _is_crowded(index: SwarmIndex) -> bool:
    """Whether racks, or hosts, have outgrown a chain. Each then needs room for those to come."""
    return bool(
        index.nested_keys and index.depths().max() > MAX_DEPTH // 2 and index.most_relayed() > FEEDS
    )


class _Market:
    """What each member would cost one reader."""

    def __init__(self, index: SwarmIndex, reader: Holder, is_crowded: bool) -> None:
        self._index, self._reader = index, reader
        self.far = index.distances(reader)
        given, yielding, takes_over = index.usage(reader, self.far)
        self._given, self.used = given, given - yielding
        # Where it would relay to those whom the source feeds, that sends no more than it does.
        self._loads = np.where(takes_over, 0, index.loads)
        self._depths, self._is_crowded = index.depths(), is_crowded
        self._below = MAX_DEPTH if self._is_crowded else index.height(reader.id)

    def spare_others(self, rows: Ints) -> None:
        """With fifth feeds in use anyway, those are better than pushing a rack further down."""
        if self._is_crowded:
            nearest = rows[self.far[rows] == self.far[rows].min()]
            if np.maximum(FEEDS + 1 - self._given[nearest], 0).sum() >= FEEDS:
                self.used = self._given

    def costs(self, rows: Ints, more: Ints | int = 0) -> Floats:
        """Of one feed from each, after `more` others."""
        index, used, depth = self._index, self.used[rows] + more, self._depths[rows]
        excess = depth + (1 + self._below - MAX_DEPTH)
        is_too_deep = (depth > 0) & (excess > 0)
        prospects = Prospects(
            self._reader,
            index.ids[rows],
            index.names[rows],
            self.far[rows],
            self._loads[rows],
            np.maximum(np.minimum(used / FEEDS, 1), is_too_deep),
        )
        costs: Floats = (
            selector_named(self._reader.reading.selector)(prospects)
            + _EXTRA_FEED * np.maximum(used + (1 - FEEDS), is_too_deep)
            + _PER_HOP * depth
            + (_TOO_DEEP + _PER_HOP_TOO_DEEP * excess) * is_too_deep
        )
        return costs + _SUSPECT * index.is_suspect[rows] if index.suspects else costs

    def buy(self, rows: Ints, count: int) -> Picks:
        """A feed never costs less than the one before it, so the cheapest come in order."""
        if len(rows) > max(_MANY_CANDIDATES, count):
            costs = self.costs(rows)
            rows = rows[costs <= np.partition(costs, count - 1)[count - 1]]
        rows, more = rows.repeat(count), np.arange(len(rows) * count) % count
        best = np.lexsort((self._index.ids[rows], self.costs(rows, more)))[:count]
        return dict(Counter(self._index.node_at(row).id for row in rows[best].tolist()))


class Swarm:
    """The holders and readers of one version, as somebody last saw them. One thread may choose."""

    def __init__(self, members: Iterable[Holder]) -> None:
        self.members = {member.id: member for member in members}
        self._is_crowded = False  # As of the last seat. In the middle of one, a source has more.

    def put(self, member: Holder) -> None:
        self._index.put(member)
        self.members[member.id] = member

    def note_load(self, member: Holder) -> None:
        """Nothing else about it has changed since `put`."""
        self._index.note_load(member)

    def remove(self, member_id: str) -> None:
        self._index.remove(member_id)
        self.members.pop(member_id, None)

    def readers(self) -> Iterator[Holder]:
        """In the order of their keys."""
        return self._index.readers()

    def seat(self, reader: Holder, ticket: int) -> Seat:
        """Place a newcomer and list it. A `ticket` that is not the largest yet is raised."""
        ticket = max(ticket, self._index.last_ticket + 1)
        key: Key = (ticket,)
        displaced, self._is_crowded = {}, _is_crowded(self._index)
        if not (picks := dict(reader.reading.sources)):
            picks = self.choose(reader, FEEDS, reader.reading.avoided)
            near, is_inside = self._key_near(reader, picks, ticket)
            displaced = {other.id: other for other in self._displaced(reader, picks, near)}
            if displaced or is_inside:
                key = near
        self.put(seated(reader, key, picks))
        moved = {}
        for other in displaced.values():
            kept = {s: n for s, n in other.reading.sources.items() if s not in picks}
            moved[other.id] = self._fill_up(other, kept, other.reading.avoided)
            self.put(seated(other, other.reading.key, moved[other.id]))
        for entry in self._index.entries_above(reader.id, MAX_DEPTH):
            moved |= self._lift(self.members[entry.id])
        return Seat(key, picks, moved)

    def may_move(self, reader: Holder) -> bool:
        """Whether any newcomer could step in front of it."""
        sources = filter(None, map(self.members.get, reader.reading.sources))
        return not reader.transports or any(distance_to(reader, source) for source in sources)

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
        index = self._index
        if among is None:
            usable = self._usable(reader)
        else:
            usable = np.zeros(len(index), bool)
            usable[index.rows_of(member.id for member in among)] = True
        if shunned:
            usable[index.rows_of(shunned)] = False
        if not usable.any():
            return {}
        market = _Market(index, reader, self._is_crowded)
        # Where a relay is already bringing a copy in, nobody else fetches one from further away.
        if len(relays := market.far[usable & index.reads & ~index.is_suspect]):
            usable &= market.far <= relays.min()
        market.spare_others(rows := usable.nonzero()[0])
        for source, feeds in (kept or {}).items():
            market.used[index.rows_of([source])] += feeds
        return market.buy(rows, count)

    def shortlist(self, reader: Holder, count: int) -> list[Holder]:
        """The best few complete holders of each kind, and of the relays that it may use."""
        index = self._index
        kinds = [kind for kind in index.kinds.values() if is_complete(kind.sample)]
        nodes = [node for kind in kinds if len(kind.nodes) <= count for node in kind.nodes]
        groups = [index.of_kinds([kind]) for kind in kinds if len(kind.nodes) > count]
        costs = _Market(index, reader, self._is_crowded).costs(np.arange(len(index)))
        costs[index.rows_of(reader.reading.avoided)] = np.inf
        for group in (*groups, self._usable(reader) & index.reads):
            rows = group.nonzero()[0]
            if len(rows) > count:
                rows = rows[costs[rows].argpartition(count)[:count]]
            nodes += map(index.node_at, rows.tolist())
        return [self.members[name] for name in sorted(node.id for node in nodes)]

    def take_turns(self, count: int) -> list[Holder]:
        """The next few complete holders of each kind."""
        chosen = []
        for kind in self._index.kinds.values():
            for node in list(islice(kind.nodes, count)) if is_complete(kind.sample) else ():
                kind.nodes.move_to_end(node)
                chosen.append(self.members[node.id])
        return chosen

    def _usable(self, reader: Holder) -> Bools:
        """`suffices`, for every row."""

        def fits(kind: Kind) -> bool:
            return suffices(reader, kind.sample)

        index = self._index
        usable = index.of_kinds(filter(fits, index.kinds.values()))
        if key := tuple(reader.reading.key[:]):
            usable[index.rows_from(key)] = False
        if (own := index.nodes.get(reader.id)) is not None and own.key:
            usable[own.row] = False
        return usable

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

    def _key_near(self, reader: Holder, picks: Picks, ticket: int) -> tuple[Key, bool]:
        """After its sources and before all who are further from them, and whether that puts it
        among a rack's readers that have only just begun."""
        nodes = [self._index.nodes[name] for name in picks]
        if not (key := max((node.key for node in nodes), default=())):
            return (-ticket,), False
        latest = next(node for node in nodes if node.key == key)
        far = max(distance_to(reader, self.members[name]) for name in picks)
        is_inside = len(key) > 1 or self._index.reach(latest) > far
        while len(key) > 2 and key[-2] <= far:
            key = key[:-2]
        is_due = is_inside and bool(reader.transports) and just_begun(self.members[latest.id])
        return (*key, far, ticket), is_due

    def _lift(self, reader: Holder) -> dict[str, Picks]:
        index = self._index
        picks = self.choose(reader, FEEDS, reader.reading.avoided) if just_begun(reader) else {}
        depths = index.depths()
        if not picks or depths[index.rows_of(picks)].max() + 1 >= index.nodes[reader.id].depth:
            return {}
        self.put(seated(reader, reader.reading.key, picks))
        return {reader.id: picks}

    def _displaced(self, reader: Holder, picks: Picks, key: Key) -> Iterator[Holder]:
        """Those whom a newcomer with this key would step in front of."""
        index, room = self._index, FEEDS + self._is_crowded
        for name, count in picks.items() if reader.transports else ():
            source = self.members[name]
            nodes = [node for node in index.nodes[name].readers if node.id not in index.suspects]
            if sum(self.members[n.id].reading.sources[name] for n in nodes) + count <= room:
                continue
            far = distance_to(reader, source)
            for node in sorted(nodes, key=lambda node: (node.key, node.id)):
                other = self.members[node.id]
                is_alike = other.manifest == reader.manifest and just_begun(other)
                if is_alike and key < node.key and yields_within(other, source) > far:
                    yield other

    @cached_property
    def _index(self) -> SwarmIndex:
        """A reader whose picks all work never needs it."""
        return SwarmIndex(self.members.values())


def seated(reader: Holder, key: Iterable[int], picks: Picks) -> Holder:
    copy = Holder()
    copy.CopyFrom(reader)
    copy.reading.key[:] = key
    copy.reading.sources.clear()
    copy.reading.sources.update(picks)
    return copy
