"""A swarm's members and feeds as numpy columns, kept current one member at a time. Pure.

A change costs only what it touches, and a choice among thousands takes a few calls of numpy.
"""

import heapq
from array import array
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from weightwire.fabric.selectors import load_of
from weightwire.fabric.swarm_members import (
    NOWHERE,
    is_complete,
    just_begun,
    kind_of,
    sample_of,
    traits_of,
    yields_within,
)
from weightwire.fabric.topology import own_levels
from weightwire.layout.columns import Bools, Ints
from weightwire.protocol.coordinator_pb2 import Holder

Key = tuple[int, ...]

_MAX_LEVEL_COLUMNS = 64


def code_of(text: str | bytes) -> int:
    """Never 0, which stands for nothing."""
    return xxhash.xxh3_64_intdigest(text.encode() if isinstance(text, str) else text) >> 1 | 1


@dataclass(eq=False, slots=True)
class Kind:
    """Members that have the same to offer. `sample` stands for them, and precedes every reader."""

    name: Hashable
    code: int
    sample: Holder
    nodes: OrderedDict["Node", None] = field(default_factory=OrderedDict)


@dataclass(eq=False, slots=True)
class Node:
    """A member, or one that is not listed though somebody reads from it."""

    id: str
    row: int
    member: Holder | None = None
    traits: object = None  # While these stay the same, so do its columns.
    kind: Kind | None = None
    key: Key = ()
    avoided: tuple[str, ...] = ()
    sources: dict["Node", int] = field(default_factory=dict)  # With the row of each feed.
    readers: set["Node"] = field(default_factory=set)
    depth: int = 0
    height: int | None = None


class Usage(NamedTuple):
    """Of each row's link, as one reader sees it."""

    given: Ints  # Feeds to others.
    yielding: Ints  # Of those, the ones that go further than this reader is.
    takes_over: Bools  # Whether it would relay to some of them.


class _Table:
    """Rows are reused, and a vacant one is all zeros."""

    def __init__(self, columns: int) -> None:
        self.cells = np.zeros((columns, 16), np.int64)
        self.size = 0
        self._vacant: list[int] = []

    def take(self) -> int:
        if self._vacant:
            return self._vacant.pop()
        if self.size == self.cells.shape[1]:
            self.cells = np.hstack([self.cells, np.zeros_like(self.cells)])
        self.size += 1
        return self.size - 1

    def vacate(self, row: int) -> None:
        self.cells[:, row] = 0
        self._vacant.append(row)

    def add_column(self) -> int:
        self.cells = np.vstack([self.cells, np.zeros_like(self.cells[0])])
        return len(self.cells) - 1

    def __getitem__(self, column: int) -> Ints:
        return self.cells[column, : self.size]


_KIND, _READS, _ID, _NAME, _MACHINE, _SUSPECT, _DEPTH, _LOAD, _FIRST_LEVEL = range(9)
_SOURCE, _READER, _COUNT, _MANIFEST, _WITHIN, _BEGUN, _FEED_COLUMNS = range(7)


class SwarmIndex:
    def __init__(self, members: Iterable[Holder]) -> None:
        self.nodes: dict[str, Node] = {}
        self.kinds: dict[Hashable, Kind] = {}
        self.last_ticket = 0  # The largest in any key that it has seen.
        self.nested_keys = 0  # Those of more than a ticket.
        # The dead stay listed for a lease, but their readers know at once.
        self.suspects: Counter[str] = Counter()
        self._members, self._feeds = _Table(_FIRST_LEVEL), _Table(_FEED_COLUMNS)
        self._at: dict[int, Node] = {}
        self._levels: dict[str, int] = {}
        self._keys: list[tuple[Key, str]] = []  # The readers in order, and so are:
        self._key_rows = array("q")
        self._unsettled: set[Node] = set()
        self._kinds_made = 0
        for member in members:
            self.put(member)

    def put(self, member: Holder) -> None:
        node, traits = self._node(member.id), traits_of(member)
        node.member = member
        if traits is None or traits != node.traits:
            self._unlist(node)
            node.traits = traits
            self._list(node, member)
        self.note_load(member)

    def note_load(self, member: Holder) -> None:
        self._members.cells[_LOAD].view(np.float64)[self.nodes[member.id].row] = load_of(member)

    def remove(self, member_id: str) -> None:
        if (node := self.nodes.get(member_id)) is not None:
            self._unlist(node)
            node.member = node.traits = None
            for reader in node.readers:
                self._feeds.cells[_WITHIN, reader.sources[node]] = NOWHERE
            self._forget_if_unused(node)

    def __len__(self) -> int:
        return self._members.size

    def node_at(self, row: int) -> Node:
        return self._at[row]

    def readers(self) -> Iterator[Holder]:
        """In the order of their keys."""
        return filter(None, (self.nodes[name].member for _, name in self._keys))

    def rows_of(self, names: Iterable[str]) -> list[int]:
        return [node.row for node in map(self.nodes.get, names) if node and node.kind]

    def of_kinds(self, kinds: Iterable[Kind]) -> Bools:
        chosen = np.zeros(len(self), bool)
        for kind in kinds:
            chosen |= self._members[_KIND] == kind.code
        return chosen

    def rows_from(self, key: Key) -> Ints:
        """Of the readers with this key or a later one."""
        return np.frombuffer(self._key_rows[bisect_left(self._keys, (key, "")) :], np.int64)

    @property
    def reads(self) -> Bools:
        return self._members[_READS].astype(bool)

    @property
    def is_suspect(self) -> Bools:
        return self._members[_SUSPECT].astype(bool)

    @property
    def ids(self) -> Ints:
        return self._members[_ID]

    @property
    def names(self) -> Ints:
        return self._members[_NAME]

    @property
    def loads(self) -> NDArray[np.float64]:
        return self._members[_LOAD].view(np.float64)

    def distances(self, reader: Holder) -> Ints:
        """`topology.distance` to every row."""
        ours = reader.place
        own = own_levels(ours, reader.reading.levels[:])
        far, together = np.full(len(self), len(own)), np.ones(len(self), bool)
        for count, level in enumerate(own, 1):
            theirs = self._level(level) if level in ours else np.zeros_like(far)
            shared, unknown = theirs == code_of(ours.get(level, "")), theirs == 0
            if level == "host":
                shared |= unknown & (self._members[_MACHINE] == code_of(reader.machine))
            together &= shared if level == "host" else shared | unknown
            far[together & shared] = len(own) - count
        return far

    def usage(self, reader: Holder, far: Ints) -> Usage:
        feeds, size = self._feeds, len(self)
        source, counts = feeds[_SOURCE], feeds[_COUNT].copy()
        if self.suspects:
            counts[self.is_suspect[feeds[_READER]]] = 0
        if (own := self.nodes.get(reader.id)) is not None:
            counts[list(own.sources.values())] = 0
        given = np.bincount(source, counts, size)[:size].astype(np.int64)
        usage = Usage(given, np.zeros(size, np.int64), np.zeros(size, bool))
        if reader.transports and not reader.reading.key:
            some = (feeds[_WITHIN] > far[source]).nonzero()[0]
            some = some[feeds[_MANIFEST][some] == code_of(reader.manifest)]
            np.add.at(usage.yielding, source[some], counts[some])
            usage.takes_over[source[some[counts[some] * feeds[_BEGUN][some] > 0]]] = True
        return usage

    def most_relayed(self) -> int:
        """The most feeds that one reader gives."""
        given = np.bincount(self._feeds[_SOURCE], self._feeds[_COUNT], len(self))[: len(self)]
        return int(given[self.reads].max(initial=0))

    def depths(self) -> Ints:
        """The longest way from a complete holder."""
        queued, self._unsettled = self._unsettled, set()
        queue, column = [(node.key, node.row) for node in queued], self._members[_DEPTH]
        heapq.heapify(queue)
        while queue:
            key, row = heapq.heappop(queue)
            node, depth = self._at[row], 0
            for source in node.sources:
                if source.depth > depth and source.key < key:
                    depth = source.depth
            if (depth := depth + bool(key)) != node.depth:
                column[row] = node.depth = depth
                for reader in node.readers:
                    if reader not in queued:
                        queued.add(reader)
                        heapq.heappush(queue, (reader.key, reader.row))
        return column

    def height(self, member_id: str) -> int:
        """The longest way to a reader that feeds nobody."""
        if (top := self.nodes.get(member_id)) is None:
            return 0
        stack = [top]
        while stack:
            if (node := stack[-1]).height is not None:
                stack.pop()
                continue
            below = [reader for reader in node.readers if reader.key > node.key]
            if unknown := [reader for reader in below if reader.height is None]:
                stack += unknown
            else:
                node.height = max(((reader.height or 0) + 1 for reader in below), default=0)
        return top.height or 0

    def reach(self, node: Node) -> int:
        """How far away a relay's furthest source is."""
        return int(max((self._feeds.cells[_WITHIN, r] for r in node.sources.values()), default=0))

    def entries_above(self, member_id: str, depth: int) -> list[Node]:
        """If it is deeper than that: those on its longest way who read from further off than all
        below them do. The highest first."""
        self.depths()
        node, entries = self.nodes[member_id], list[Node]()
        if node.depth <= depth:
            return entries
        furthest = self.reach(node)
        while node.depth > 1:
            node = next(s for s in node.sources if s.depth == node.depth - 1 and s.key < node.key)
            if (reach := self.reach(node)) > furthest:
                entries, furthest = [node, *entries], reach
        return entries

    def _list(self, node: Node, member: Holder) -> None:
        if (kind := self.kinds.get(name := kind_of(member))) is None:
            self._kinds_made += 1
            kind = self.kinds[name] = Kind(name, self._kinds_made, sample_of(member))
        node.kind = kind
        kind.nodes[node] = None
        cells, place = self._members.cells, member.place
        codes = map(code_of, (member.id, member.name, member.machine))
        is_suspect = node.id in self.suspects
        cells[:_DEPTH, node.row] = kind.code, not is_complete(member), *codes, is_suspect
        for level, column in self._levels.items():
            cells[column, node.row] = code_of(place[level]) if level in place else 0
        if not is_complete(member):
            self._list_reading(node, member)
        for reader in node.readers:
            assert reader.member is not None
            self._feeds.cells[_WITHIN, reader.sources[node]] = yields_within(reader.member, member)
        if node.key or node.depth:
            self._unsettle(node)

    def _list_reading(self, node: Node, member: Holder) -> None:
        reading = member.reading
        node.key, node.avoided = tuple(reading.key[:]), tuple(reading.avoided[:])
        if node.key:
            at = bisect_left(self._keys, (node.key, node.id))
            self._keys.insert(at, (node.key, node.id))
            self._key_rows.insert(at, node.row)
            self.nested_keys += len(node.key) > 1
            self.last_ticket = max(self.last_ticket, max(node.key), -min(node.key))
        self._suspect(node.avoided, 1)
        manifest, begun = code_of(member.manifest), just_begun(member)
        for source_id, count in reading.sources.items():
            if (source := self._node(source_id)) is not node:
                row = node.sources[source] = self._feeds.take()
                source.readers.add(node)
                within = yields_within(member, source.member) if source.member else NOWHERE
                self._feeds.cells[:, row] = source.row, node.row, count, manifest, within, begun

    def _unlist(self, node: Node) -> None:
        if (kind := node.kind) is None:
            return
        self._unsettle(node)
        del kind.nodes[node]
        if not kind.nodes:
            del self.kinds[kind.name]
        self._members.cells[_KIND, node.row] = 0
        if node.key:
            at = bisect_left(self._keys, (node.key, node.id))
            del self._keys[at], self._key_rows[at]
            self.nested_keys -= len(node.key) > 1
        self._suspect(node.avoided, -1)
        for source, row in node.sources.items():
            self._feeds.vacate(row)
            source.readers.remove(node)
            self._forget_if_unused(source)
        node.kind, node.key, node.avoided, node.sources = None, (), (), {}

    def _unsettle(self, node: Node) -> None:
        """Depths and heights are worked out when they are next asked for."""
        self._unsettled.update(node.readers, [node])
        node.height, above = None, list(node.sources)
        for each in above:
            if each.height is not None:
                each.height = None
                above += each.sources

    def _suspect(self, names: Collection[str], change: int) -> None:
        for name in names:
            self.suspects[name] += change
            if not self.suspects[name]:
                del self.suspects[name]
            if (node := self.nodes.get(name)) is not None:
                self._members.cells[_SUSPECT, node.row] = name in self.suspects

    def _node(self, name: str) -> Node:
        if (node := self.nodes.get(name)) is None:
            node = self.nodes[name] = Node(name, self._members.take())
            self._at[node.row] = node
        return node

    def _forget_if_unused(self, node: Node) -> None:
        if node.member is None and not node.readers:
            del self.nodes[node.id], self._at[node.row]
            self._members.vacate(node.row)
            self._unsettled.discard(node)

    def _level(self, level: str) -> Ints:
        """Only the levels that readers ask about have columns."""
        if level not in self._levels:
            if len(self._levels) < _MAX_LEVEL_COLUMNS:
                column = self._members.add_column()
            else:
                column = self._levels.pop(next(iter(self._levels)))
            self._levels[level] = column
            for node in self.nodes.values():
                value = node.member.place.get(level) if node.member else None
                self._members.cells[column, node.row] = 0 if value is None else code_of(value)
        return self._members[self._levels[level]]
