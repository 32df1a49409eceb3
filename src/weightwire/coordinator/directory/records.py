"""Records, their holders and their tombstones.

- A name has one record. It is replaced only while nobody holds it, or by a newer record.
- A holder counts for a record only if it carries that record's stamp.
- A tombstone hides every record of its name up to its own stamp, whatever is announced later.
- Stamps only grow within a model, and holders bring theirs back, so a lost store loses no order.
- A record that nobody holds lasts for a grace period, unless its model has many later such ones.

The store changes one key at a time. A holder is therefore written before its record, and the record
is rewritten on every announcement: of two racing publishers, the second always sees the first.
"""

from collections.abc import Iterator, Sequence

from weightwire.coordinator.directory.clock import HISTORY_SECONDS, Clock
from weightwire.coordinator.directory.memo import Memo
from weightwire.coordinator.keys import above, holder_key, key_of, record_key
from weightwire.coordinator.stores.base import ABSENT, Store
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import storage_content

MAX_UNHELD = 64  # Of one model. Every `wait` reads them all.

_GRACE_LEASES = 15
_REMEMBERED_REQUESTS = 16

Verdict = tuple["pb.AnnounceReply.Outcome", pb.Record]


class Records:
    def __init__(self, store: Store, lease: float, clock: Clock) -> None:
        self._store, self._lease, self._grace = store, lease, _GRACE_LEASES * lease
        self._clock = clock
        self._renewed: Memo[bool] = Memo(lease)
        self._until_sweep: Memo[int] = Memo(self._grace)

    def named(self, name: pb.Name) -> pb.Record | None:
        if (entry := self._store.get(record_key(name))) is None:
            return None
        record = pb.Record.FromString(entry.value)
        return record if record.stamp > self.retired(name) else None

    def under(self, *scope: str) -> Sequence[pb.Record]:
        """The live records of every model, one model or one version: by model, oldest first."""
        records = [
            pb.Record.FromString(e.value) for e in self._store.list(key_of("records", *scope))
        ]
        # One by one, as a long run leaves far more tombstones than it has records.
        live = (record for record in records if record.stamp > self.retired(record.name))
        return sorted(live, key=lambda record: (record.name.model, record.stamp))

    def holders_of(self, record: pb.Record) -> Iterator[pb.Holder]:
        entries = self._store.list(holder_key(record.name))
        holders = (pb.Holder.FromString(entry.value) for entry in entries)
        return (holder for holder in holders if holder.stamp == record.stamp)

    def retired(self, name: pb.Name) -> int:
        """The stamp of its tombstone, or 0."""
        entry = self._store.get(key_of("tombstones", name.model, name.version))
        return pb.Tombstone.FromString(entry.value).stamp if entry else 0

    def renew(self, name: pb.Name, holder_id: str) -> bool:
        """For one who has just read the record. That lasts many leases, so few need renew it."""
        if not self._store.renew(holder_key(name, holder_id), self._lease):
            return False
        if not self._renewed.get(key := record_key(name)):
            self._renewed.put(key, True)
            return self._store.renew(key, self._grace)
        return True

    def retire(self, name: pb.Name, request_id: str) -> int:
        key = key_of("tombstones", name.model, name.version)
        while True:
            entry = self._store.get(key)
            tombstone = pb.Tombstone.FromString(entry.value if entry else b"")
            if request_id and request_id in tombstone.request_ids:
                break
            tombstone = pb.Tombstone(
                stamp=self._clock.tick(name.model),
                request_ids=[*tombstone.request_ids, request_id][-_REMEMBERED_REQUESTS:],
            )
            revision = entry.revision if entry else ABSENT
            if self._store.swap(key, revision, tombstone.SerializeToString(), HISTORY_SECONDS):
                break
        for kind, message in (("records", pb.Record), ("holders", pb.Holder)):
            for old in self._store.list(key_of(kind, name.model, name.version)):
                if message.FromString(old.value).stamp <= tombstone.stamp:
                    self._store.swap(old.key, old.revision, None)
        return tombstone.stamp

    def enter(self, offered: pb.Record, holders: Sequence[pb.Holder], stamp: int = 0) -> Verdict:
        """List holders under a record. `stamp` is proposed for one that is new."""
        name = offered.name
        while True:
            entry = self._store.get(record_key(name))
            retired = self.retired(name)
            current = pb.Record.FromString(entry.value) if entry else None
            if current is not None and current.stamp <= retired:
                current = None
            outcome, record = self._decide(offered, current, retired, holders, stamp)
            if outcome != pb.AnnounceReply.ACCEPTED:
                for holder in holders:
                    self._store.swap(holder_key(name, holder.id), None, None)
                return outcome, record
            if record is not current and not name.variant:
                # Outlives the record, for those who ask what comes after a version that has gone.
                stamp_key = key_of("stamps", name.model, name.version)
                self._store.swap(stamp_key, None, b"%d" % record.stamp, HISTORY_SECONDS)
            if record.shares:
                record.nbytes = min(record.nbytes, offered.nbytes)
            for holder in holders:
                holder.stamp = record.stamp
                listing = holder.SerializeToString()
                self._store.swap(holder_key(name, holder.id), None, listing, self._lease)
            revision, value = entry.revision if entry else ABSENT, record.SerializeToString()
            if self._store.swap(record_key(name), revision, value, self._grace):
                if entry is None:
                    self._note_new(name.model)
                return outcome, record

    def _note_new(self, model: str) -> None:
        """Sweeps are spaced by how many records they leave, so each record costs the same."""
        left = self._until_sweep.get(model) or MAX_UNHELD
        self._until_sweep.put(model, left - 1)
        if left == 1:
            self._until_sweep.put(model, max(self._sweep(model), MAX_UNHELD) // 2)

    def _sweep(self, model: str) -> int:
        """Returns how many records are left. One that gains a holder meanwhile has changed."""
        entries = self._store.list(key_of("records", model))
        held = {above(entry.key) for entry in self._store.list(key_of("holders", model))}
        unheld = []
        for entry in entries:
            name = (record := pb.Record.FromString(entry.value)).name
            if holder_key(name) not in held and record.content != storage_content(name.version):
                unheld.append((record.stamp, entry))
        surplus = sorted(unheld)[:-MAX_UNHELD]
        for _, entry in surplus:
            self._store.swap(entry.key, entry.revision, None)
        return len(entries) - len(surplus)

    def _decide(
        self,
        offered: pb.Record,
        current: pb.Record | None,
        retired: int,
        holders: Sequence[pb.Holder],
        proposed: int,
    ) -> Verdict:
        accepted, model = pb.AnnounceReply.ACCEPTED, offered.name.model
        if 0 < (offered.stamp or proposed) <= retired:
            return pb.AnnounceReply.RETIRED, offered
        if current is not None and offered.stamp <= current.stamp:
            if offered.content == current.content:
                return accepted, current
            ours = {holder.id for holder in holders}
            if offered.stamp or any(h.id not in ours for h in self.holders_of(current)):
                return pb.AnnounceReply.TAKEN, current
        record = pb.Record()
        record.CopyFrom(offered)
        if not record.stamp and (current is None or proposed > current.stamp):
            record.stamp = proposed
        latest = self._clock.advance(model, record.stamp)
        record.stamp = record.stamp or latest
        return accepted, record
