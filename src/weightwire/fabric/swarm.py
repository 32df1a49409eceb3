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

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from weightwire.addresses import is_private_to_host
from weightwire.fabric.selectors import Floats, Prospects, selector_named
from weightwire.fabric.swarm_index import Kind, SwarmIndex, distance_to, just_begun, yields_within
from weightwire.fabric.swarm_index import is_complete as is_complete
from weightwire.layout.columns import Bools, Ints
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

_MANY_CANDIDATES = 128  # From here it pays to price one feed from each before the others.


class Seat(NamedTuple):
    key: tuple[int, ...]
    picks: Picks
    moved: dict[str, Picks]  # New picks for the readers that it stepped in front of.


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


class _Market:
    """What each member would cost one reader."""

    def __init__(self, index: SwarmIndex, reader: Holder) -> None:
        self._index, self._reader = index, reader
        self.far = index.distances(reader)
        self.used, takes_over = index.usage(reader, self.far)
        # Where it would relay to those whom the source feeds, that sends no more than it does.
        self._loads = np.where(takes_over, 0, index.loads)
        self._depths, self._below = index.depths(), index.height(reader.id)

    def costs(self, rows: Ints, more: Ints | int = 0) -> Floats:
        """Of one feed from each, after `more` others."""
        index, used, depth = self._index, self.used[rows] + more, self._depths[rows]
        excess = depth + (1 + self._below - MAX_DEPTH)
        prospects = Prospects(
            self._reader,
            index.ids[rows],
            index.names[rows],
            self.far[rows],
            self._loads[rows],
            np.minimum(used / FEEDS, 1),
        )
        costs: Floats = (
            selector_named(self._reader.reading.selector)(prospects)
            + _EXTRA_FEED * np.maximum(used + (1 - FEEDS), 0)
            + _PER_HOP * depth
            + (_TOO_DEEP + _PER_HOP_TOO_DEEP * excess) * ((depth > 0) & (excess > 0))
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
        key: tuple[int, ...] = (ticket,)
        displaced = {}
        if not (picks := dict(reader.reading.sources)):
            picks = self.choose(reader, FEEDS, reader.reading.avoided)
            latest = max((self._index.nodes[source].key for source in picks), default=())
            between = (*latest, -ticket)  # Directly after its last source.
            if displaced := {other.id: other for other in self._displaced(reader, picks, between)}:
                key = between
        self.put(seated(reader, key, picks))
        moved = {}
        for other in displaced.values():
            kept = {s: n for s, n in other.reading.sources.items() if s not in picks}
            moved[other.id] = self._fill_up(other, kept, other.reading.avoided)
            self.put(seated(other, other.reading.key, moved[other.id]))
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
        market = _Market(index, reader)
        for source, feeds in (kept or {}).items():
            market.used[index.rows_of([source])] += feeds
        # Where a relay is already bringing a copy in, nobody else fetches one from further away.
        if len(relays := market.far[usable & index.reads & ~index.is_suspect]):
            usable &= market.far <= relays.min()
        return market.buy(usable.nonzero()[0], count)

    def shortlist(self, reader: Holder, count: int) -> list[Holder]:
        """The best few complete holders of each kind, and of the relays that it may use."""
        index = self._index
        kinds = [kind for kind in index.kinds.values() if is_complete(kind.sample)]
        nodes = [node for kind in kinds if len(kind.nodes) <= count for node in kind.nodes]
        groups = [index.of_kinds([kind]) for kind in kinds if len(kind.nodes) > count]
        costs = _Market(index, reader).costs(np.arange(len(index)))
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

    def _displaced(self, reader: Holder, picks: Picks, key: tuple[int, ...]) -> Iterator[Holder]:
        """Those whom a newcomer with this key would step in front of."""
        index = self._index
        for name, count in picks.items() if reader.transports else ():
            source = self.members[name]
            nodes = [node for node in index.nodes[name].readers if node.id not in index.suspects]
            if sum(self.members[n.id].reading.sources[name] for n in nodes) + count <= FEEDS:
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
