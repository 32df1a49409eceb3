"""The pulls under way. Each is seated among the others, so that a burst does not herd.

A seat is only advice, apart from its key. A reader keeps both and brings them back with every
heartbeat, so a lost store costs nothing. Two coordinators that seat readers at the same moment may
overload a source, but cannot make a cycle.
"""

import threading
from collections.abc import Callable, Iterable, Sequence

from weightwire.addresses import is_private_to_host
from weightwire.coordinator.keys import reader_key
from weightwire.coordinator.stores.base import Store
from weightwire.fabric.swarm import Swarm, seated
from weightwire.protocol import coordinator_pb2 as pb

_MAX_LEASE_SECONDS = 8.0  # A reader that has died misleads every newcomer for this long.
_HEARTBEATS_PER_LEASE = 4


class Readers:
    def __init__(self, store: Store, lease: float, next_ticket: Callable[[str], int]) -> None:
        self._store = store
        self._lease = min(lease, _MAX_LEASE_SECONDS)
        self._next_ticket = next_ticket
        self._seating = threading.Lock()

    def join(
        self, request: pb.JoinRequest, holders: Callable[[], Sequence[pb.Holder]]
    ) -> pb.JoinReply:
        name, reader = request.name, request.reader

        def members() -> list[pb.Holder]:
            # Readers first: one that finishes meanwhile is then seen twice, rather than not at all.
            listed = [*self.of(name, reader.reading.content), *holders()]
            return [m for m in {m.id: m for m in listed}.values() if m.id != reader.id]

        others = None
        if reader.reading.key:
            moved = self._renew(name, reader)
            if moved or request.wants_members:
                others = members()
        else:
            with self._seating:
                others = members()
                reader = self._seat(name, reader, Swarm(others))
        reply = pb.JoinReply(
            reading=reader.reading,
            members=others,
            heartbeat_seconds=self._lease / _HEARTBEATS_PER_LEASE,
        )
        as_seen_from(reader.network, reply.members)
        return reply

    def leave(self, name: pb.Name, reader_id: str) -> None:
        self._store.swap(reader_key(name, reader_id), None, None)

    def of(self, name: pb.Name, content: str) -> list[pb.Holder]:
        readers = (pb.Holder.FromString(e.value) for e in self._store.list(reader_key(name)))
        return [reader for reader in readers if reader.reading.content == content]

    def _seat(self, name: pb.Name, reader: pb.Holder, swarm: Swarm) -> pb.Holder:
        key = reader_key(name, reader.id)
        if (entry := self._store.get(key)) is not None:  # The first reply was lost.
            return pb.Holder.FromString(entry.value)
        seat = swarm.seat(reader, self._next_ticket(name.model))
        reader = seated(reader, seat.key, seat.picks)
        self._store.swap(key, None, reader.SerializeToString(), self._lease)
        for other_id, picks in seat.moved.items():
            while entry := self._store.get(reader_key(name, other_id)):
                other = pb.Holder.FromString(entry.value)
                other = seated(other, other.reading.key, picks)
                other.reading.revision += 1
                value = other.SerializeToString()
                if self._store.swap(entry.key, entry.revision, value, self._lease):
                    break
        return reader

    def _renew(self, name: pb.Name, reader: pb.Holder) -> bool:
        """Store what a reader says of itself, unless it has yet to hear of being moved."""
        key = reader_key(name, reader.id)
        while True:
            entry = self._store.get(key)
            listed = pb.Holder.FromString(entry.value if entry else b"").reading
            if moved := listed.revision > reader.reading.revision:
                reader.CopyFrom(seated(reader, reader.reading.key, dict(listed.sources)))
                reader.reading.revision = listed.revision
            revision = entry.revision if entry else None
            if self._store.swap(key, revision, reader.SerializeToString(), self._lease):
                return moved


def as_seen_from(network: str, holders: Iterable[pb.Holder]) -> None:
    """Blank the loopback addresses of other hosts, which would lead a reader to its own."""
    for holder in holders:
        if holder.network != network and is_private_to_host(holder.address):
            holder.address = ""
