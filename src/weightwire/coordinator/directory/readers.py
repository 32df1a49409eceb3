"""The pulls under way. Each is seated among the others, so that a burst does not herd.

A seat is only advice, apart from its key. A reader keeps both and brings them back with every
heartbeat, so a lost store costs nothing. Two coordinators that seat readers at the same moment may
overload a source, but cannot make a cycle: any keys at all are an order.
"""

import time
from collections.abc import Iterable

from weightwire.addresses import is_private_to_host
from weightwire.coordinator.directory.views import View, Views
from weightwire.coordinator.keys import reader_key
from weightwire.coordinator.stores.base import ABSENT, Store
from weightwire.fabric.swarm import Picks, seated
from weightwire.fabric.swarm_excerpts import FEW_MEMBERS, members_for
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import storage_content

_MAX_LEASE_SECONDS = 8.0  # A reader that has died misleads every newcomer for this long.
_HEARTBEATS_PER_LEASE = 4
_BEATS_PER_SECOND = 50  # From all of a large swarm's readers, unless their leases need more:
_LONGEST_REST_LEASES = 3 / 8


class Readers:
    def __init__(self, store: Store, lease: float, views: Views) -> None:
        self._store, self._views = store.loose, views
        self._lease = min(lease, _MAX_LEASE_SECONDS)

    def join(self, request: pb.JoinRequest) -> pb.JoinReply:
        name, reader, content = request.name, request.reader, request.reader.reading.content
        reply = pb.JoinReply(heartbeat_seconds=self._lease / _HEARTBEATS_PER_LEASE)
        is_new = not reader.reading.key
        if is_new or self._renew(name, reader) or request.wants_members:
            with self._views.of(name, content) as view:
                if is_new:
                    reader = self._seat(name, reader, view)
                of_storage = content == storage_content(name.version)
                members = members_for(
                    view.swarm, reader, wants_choice=request.wants_members, of_storage=of_storage
                )
                reply.members.extend(members)
            as_seen_from(reader.network, reply.members)
        if (count := self._views.count_readers(name, content)) > FEW_MEMBERS:
            reply.rest_seconds = min(count / _BEATS_PER_SECOND, _LONGEST_REST_LEASES * self._lease)
        reply.reading.CopyFrom(reader.reading)
        return reply

    def leave(self, name: pb.Name, reader_id: str) -> None:
        self._store.swap(reader_key(name, reader_id), None, None)

    def of(self, name: pb.Name, content: str) -> list[pb.Holder]:
        readers = (pb.Holder.FromString(e.value) for e in self._store.list(reader_key(name)))
        return [reader for reader in readers if reader.reading.content == content]

    def _seat(self, name: pb.Name, reader: pb.Holder, view: View) -> pb.Holder:
        if (listed := view.readers.get(reader.id)) is not None:  # The first reply was lost.
            return listed
        seat = view.swarm.seat(reader, time.time_ns())
        reader = view.swarm.members[reader.id]
        self._store.swap(
            reader_key(name, reader.id), None, value := reader.SerializeToString(), self._lease
        )
        view.note_written(reader, value)
        for other_id, picks in seat.moved.items():
            self._move(reader_key(name, other_id), picks)
        return reader

    def _move(self, key: str, picks: Picks) -> None:
        while entry := self._store.get(key):
            other = pb.Holder.FromString(entry.value)
            other = seated(other, other.reading.key, picks)
            other.reading.revision += 1
            if self._store.swap(key, entry.revision, other.SerializeToString(), self._lease):
                return

    def _renew(self, name: pb.Name, reader: pb.Holder) -> bool:
        """Store what a reader says of itself, unless it has yet to hear of being moved."""
        key = reader_key(name, reader.id)
        while True:
            entry = self._store.get(key)
            listed = pb.Holder.FromString(entry.value if entry else b"").reading
            # A seat under another key is from a call whose reply was lost.
            if (
                moved := listed.revision > reader.reading.revision
                and listed.key == reader.reading.key
            ):
                reader.CopyFrom(seated(reader, reader.reading.key, dict(listed.sources)))
                reader.reading.revision = listed.revision
            revision = entry.revision if entry else ABSENT
            if self._store.swap(key, revision, reader.SerializeToString(), self._lease):
                return moved


def as_seen_from(network: str, holders: Iterable[pb.Holder]) -> None:
    """Blank the loopback addresses of other hosts, which would lead a reader to its own."""
    for holder in holders:
        if holder.network != network and is_private_to_host(holder.address):
            holder.address = ""
