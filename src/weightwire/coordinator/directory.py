"""The coordinator's rules, above any store.

- A name has one record. It is replaced only while nobody holds it, or by a newer record.
- A holder counts for a record only if it carries that record's stamp.
- A tombstone hides every record of its name up to its own stamp, whatever is announced later.
- Stamps only grow within a model, and holders bring theirs back, so a lost store loses no order.

The store changes one key at a time. A holder is therefore written before its record, and the record
is rewritten on every announcement: of two racing publishers, the second always sees the first.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import xxhash

from weightwire.addresses import is_wildcard, parse_address
from weightwire.coordinator.keys import holder_key, key_of, record_key
from weightwire.coordinator.readers import Readers, as_seen_from
from weightwire.coordinator.stores.base import ABSENT, Store
from weightwire.errors import InvalidInput
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.directory_client import MAX_WATCH_SECONDS
from weightwire.protocol.names import MAX_METADATA_BYTES, check_text, checked_name

_GRACE_LEASES = 15
_HEARTBEATS_PER_LEASE = 4
_HISTORY_SECONDS = 30 * 86400.0  # How long tombstones, stamps and clocks last.
_REMEMBERED_REQUESTS = 16
_LOAD_STEP = 0.02
_MAX_LISTING_BYTES = 64 << 10
_T = TypeVar("_T")


class Directory:
    """Has one method for each call of the Coordinator service."""

    def __init__(self, store: Store, lease: float) -> None:
        self._store = store
        self._lease = lease
        self._grace = _GRACE_LEASES * lease
        self._heartbeat = lease / _HEARTBEATS_PER_LEASE
        self._readers = Readers(store, lease, self._tick)

    def announce(self, request: pb.AnnounceRequest) -> pb.AnnounceReply:
        _check_announcement(request)
        offered, name = request.record, request.record.name
        listing = holder_key(name, request.holder.id)
        while True:
            entry = self._store.get(record_key(name))
            retired = self._tombstone(name.model, name.version).stamp
            current = pb.Record.FromString(entry.value) if entry else None
            if current is not None and current.stamp <= retired:
                current = None
            outcome, record = self._decide(offered, current, retired, request.holder.id)
            if outcome != pb.AnnounceReply.ACCEPTED:
                self._store.swap(listing, None, None)
                break
            if record is not current and not name.variant:
                # Outlives the record, for those who ask what comes after a version that has gone.
                stamp_key = key_of("stamps", name.model, name.version)
                self._store.swap(stamp_key, None, b"%d" % record.stamp, _HISTORY_SECONDS)
            if request.HasField("holder"):
                request.holder.stamp = record.stamp
                self._store.swap(listing, None, request.holder.SerializeToString(), self._lease)
            revision = entry.revision if entry else ABSENT
            if self._store.swap(
                record_key(name), revision, record.SerializeToString(), self._grace
            ):
                break
        self._readers.leave(name, request.holder.id)
        return pb.AnnounceReply(outcome=outcome, record=record, heartbeat_seconds=self._heartbeat)

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatReply:
        forgotten = []
        for claim in request.claims:
            record = self._record(claim.name)
            if not (
                record is not None
                and record.stamp == claim.stamp
                and self._store.renew(holder_key(claim.name, claim.holder_id), self._lease)
                and self._store.renew(record_key(claim.name), self._grace)
            ):
                forgotten.append(claim.holder_id)
            else:
                self._note_load(claim, request.load if request.HasField("load") else None)
        return pb.HeartbeatReply(forgotten=forgotten, heartbeat_seconds=self._heartbeat)

    def withdraw(self, request: pb.WithdrawRequest) -> pb.Empty:
        for claim in request.claims:
            self._store.swap(holder_key(claim.name, claim.holder_id), None, None)
        return pb.Empty()

    def retire(self, request: pb.RetireRequest) -> pb.Empty:
        name = checked_name(request.model, request.version)
        key = key_of("tombstones", name.model, name.version)
        while True:
            entry = self._store.get(key)
            tombstone = pb.Tombstone.FromString(entry.value if entry else b"")
            if request.request_id in tombstone.request_ids:
                break
            tombstone = pb.Tombstone(
                stamp=self._tick(name.model),
                request_ids=[*tombstone.request_ids, request.request_id][-_REMEMBERED_REQUESTS:],
            )
            revision = entry.revision if entry else ABSENT
            if self._store.swap(key, revision, tombstone.SerializeToString(), _HISTORY_SECONDS):
                break
        for kind, message in (("records", pb.Record), ("holders", pb.Holder)):
            for old in self._store.list(key_of(kind, name.model, name.version)):
                if message.FromString(old.value).stamp <= tombstone.stamp:
                    self._store.swap(old.key, old.revision, None)
        return pb.Empty()

    def find(self, request: pb.FindRequest) -> pb.FindReply:
        name = checked_name(request.name.model, request.name.version, request.name.variant)

        def look() -> pb.FindReply:
            found = self._versions(name.model, name.version)
            reply = pb.FindReply(version=next((v for v in found if v.record.name == name), None))
            as_seen_from(request.network, reply.version.holders)
            # Without loads, which change all the time and are no news to one who waits.
            listed = [(holder.id, holder.address) for holder in reply.version.holders]
            news = (reply.version.record.stamp, listed, list(reply.version.variants))
            reply.tag = xxhash.xxh3_64_hexdigest(repr(news).encode())
            return reply

        prefixes = (record_key(name), holder_key(name))
        return self._watch(
            prefixes, request.wait_seconds, look, lambda r: r.tag != request.seen_tag
        )

    def join(self, request: pb.JoinRequest) -> pb.JoinReply:
        name = checked_name(request.name.model, request.name.version, request.name.variant)
        _check_holder(request.reader, listens=bool(request.reader.transports))
        check_text("content id", request.reader.reading.content)

        def holders() -> Sequence[pb.Holder]:
            record = self._record(name)
            if record is None or record.content != request.reader.reading.content:
                return []
            return self._holders_of(record)

        return self._readers.join(request, holders)

    def leave(self, request: pb.Claim) -> pb.Empty:
        self._readers.leave(request.name, request.holder_id)
        return pb.Empty()

    def next(self, request: pb.NextRequest) -> pb.NextReply:
        model = check_text("model", request.model)

        def look() -> pb.NextReply:
            records = [record for record in self._records(model) if not record.name.variant]
            after = request.after_stamp
            if not after and request.after:
                live = (record.stamp for record in records if record.name.version == request.after)
                entry = self._store.get(key_of("stamps", model, request.after))
                after = next(live, int(entry.value) if entry else 0)
            later = [record for record in records if record.stamp > after]
            return pb.NextReply(record=later[-1] if later else None, after_stamp=after)

        prefixes = (key_of("records", model),)
        return self._watch(prefixes, request.wait_seconds, look, lambda r: r.HasField("record"))

    def list(self, request: pb.ListRequest) -> pb.ListReply:
        versions = self._versions(*filter(None, [request.model]))
        for version in versions:
            version.readers.extend(self._readers.of(version.record.name, version.record.content))
        return pb.ListReply(versions=versions)

    def _decide(
        self, offered: pb.Record, current: pb.Record | None, retired: int, holder_id: str
    ) -> tuple[pb.AnnounceReply.Outcome, pb.Record]:
        accepted, model = pb.AnnounceReply.ACCEPTED, offered.name.model
        if 0 < offered.stamp <= retired:
            return pb.AnnounceReply.RETIRED, offered
        if current is not None and offered.stamp <= current.stamp:
            if offered.content == current.content:
                return accepted, current
            if offered.stamp or any(h.id != holder_id for h in self._holders_of(current)):
                return pb.AnnounceReply.TAKEN, current
        record = pb.Record()
        record.CopyFrom(offered)
        if offered.stamp:
            self._tick(model, offered.stamp)
        else:
            record.stamp = self._tick(model)
        return accepted, record

    def _holders_of(self, record: pb.Record) -> Sequence[pb.Holder]:
        entries = self._store.list(holder_key(record.name))
        holders = (pb.Holder.FromString(entry.value) for entry in entries)
        return [holder for holder in holders if holder.stamp == record.stamp]

    def _note_load(self, claim: pb.Claim, load: float | None) -> None:
        """Only a change that could matter is worth a write."""
        if (entry := self._store.get(holder_key(claim.name, claim.holder_id))) is None:
            return
        holder = pb.Holder.FromString(entry.value)
        if load is None or not 0 <= load <= 1:
            if not holder.HasField("load"):
                return
            holder.ClearField("load")
        elif holder.HasField("load") and abs(holder.load - load) < _LOAD_STEP:
            return
        else:
            holder.load = load
        self._store.swap(entry.key, entry.revision, holder.SerializeToString(), self._lease)

    def _tick(self, model: str, at_least: int = 0) -> int:
        """A stamp later than all that this model has had, even if the wall clock has gone back."""
        key = key_of("clocks", model)
        while True:
            entry = self._store.get(key)
            stamp = max(time.time_ns(), at_least, int(entry.value) + 1 if entry else 0)
            revision = entry.revision if entry else ABSENT
            if self._store.swap(key, revision, b"%d" % stamp, _HISTORY_SECONDS):
                return stamp

    def _tombstone(self, model: str, version: str) -> pb.Tombstone:
        entry = self._store.get(key_of("tombstones", model, version))
        return pb.Tombstone.FromString(entry.value if entry else b"")

    def _record(self, name: pb.Name) -> pb.Record | None:
        if (entry := self._store.get(record_key(name))) is None:
            return None
        record = pb.Record.FromString(entry.value)
        return record if record.stamp > self._tombstone(name.model, name.version).stamp else None

    def _records(self, *scope: str) -> Sequence[pb.Record]:
        """The live records of every model, one model or one version: by model, oldest first."""
        records = [
            pb.Record.FromString(e.value) for e in self._store.list(key_of("records", *scope))
        ]
        retired = {
            entry.key: pb.Tombstone.FromString(entry.value).stamp
            for entry in self._store.list(key_of("tombstones", *scope))
        }
        live = (
            record
            for record in records
            if record.stamp
            > retired.get(key_of("tombstones", record.name.model, record.name.version), 0)
        )
        return sorted(live, key=lambda record: (record.name.model, record.stamp))

    def _versions(self, *scope: str) -> Sequence[pb.Version]:
        records = self._records(*scope)
        holders = defaultdict(list)
        for entry in self._store.list(key_of("holders", *scope)):
            holder = pb.Holder.FromString(entry.value)
            holders[entry.key[:-1].rpartition("/")[0] + "/", holder.stamp].append(holder)
        variants = defaultdict(list)
        for record in records:
            variants[record.name.model, record.name.version].append(record.name.variant)
        return [
            pb.Version(
                record=record,
                holders=holders[holder_key(record.name), record.stamp],
                variants=sorted(variants[record.name.model, record.name.version]),
            )
            for record in records
        ]

    def _watch(
        self,
        prefixes: Sequence[str],
        seconds: float,
        look: Callable[[], _T],
        is_news: Callable[[_T], bool],
    ) -> _T:
        deadline = time.monotonic() + (min(seconds, MAX_WATCH_SECONDS) if seconds > 0 else 0)
        with self._store.watch(prefixes) as changed:
            while not is_news(answer := look()) and changed.wait(deadline - time.monotonic()):
                if time.monotonic() >= deadline:
                    return look()
                changed.clear()
        return answer


def _check_announcement(request: pb.AnnounceRequest) -> None:
    record = request.record
    checked_name(record.name.model, record.name.version, record.name.variant)
    check_text("content id", record.content)
    if not 0 <= record.stamp < 2**62 or len(record.metadata_json) > MAX_METADATA_BYTES:
        raise InvalidInput("The record's stamp or metadata is out of range")
    if request.HasField("holder"):
        _check_holder(request.holder, listens=True)


def _check_holder(holder: pb.Holder, *, listens: bool) -> None:
    check_text("holder's id", holder.id)
    if not 0 <= holder.load <= 1 or holder.ByteSize() > _MAX_LISTING_BYTES:
        raise InvalidInput("The holder's load or the size of its listing is out of range")
    try:
        if listens and is_wildcard(parse_address(holder.address).host):
            raise ValueError("nobody can dial a wildcard")
    except ValueError as error:
        raise InvalidInput(
            f"The address {holder.address[:80]!r} cannot be advertised ({error}): "
            "correct the holder's `host` setting"
        ) from None
