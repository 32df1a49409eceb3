"""The coordinator's rules, above any store.

- A name has one record. It is replaced only while nobody holds it, or by a newer record.
- A holder counts for a record only if it carries that record's stamp.
- A tombstone hides every record of its name up to its own stamp, whatever is announced later.
- Stamps only grow within a model, and holders bring theirs back, so a lost store loses no order.
- A version of several ranks gets its record only when all ranks of one run hold it at once.

The store changes one key at a time. A holder is therefore written before its record, and the record
is rewritten on every announcement: of two racing publishers, the second always sees the first.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import xxhash

from weightwire.coordinator.checks import check_announcement, check_holder, check_rank
from weightwire.coordinator.followers import Followers
from weightwire.coordinator.keys import holder_key, key_of, record_key
from weightwire.coordinator.notes import Notes
from weightwire.coordinator.ranks import Ranks, Rivalled, has_share, record_of
from weightwire.coordinator.readers import Readers, as_seen_from
from weightwire.coordinator.stores.base import ABSENT, Store
from weightwire.coordinator.watching import SharedLooks, watch
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import check_text, checked_name, storage_content

_GRACE_LEASES = 15
_HEARTBEATS_PER_LEASE = 4
_HISTORY_SECONDS = 30 * 86400.0  # How long tombstones, stamps and clocks last.
_REMEMBERED_REQUESTS = 16
_LOAD_STEP = 0.02
_MAX_NAMED = 64
_Verdict = tuple["pb.AnnounceReply.Outcome", pb.Record]


class Directory:
    """Has one method for each call of the Coordinator service."""

    def __init__(self, store: Store, lease: float) -> None:
        self._store = store
        self._lease = lease
        self._grace = _GRACE_LEASES * lease
        self._heartbeat = lease / _HEARTBEATS_PER_LEASE
        self._readers = Readers(store, lease, self._tick)
        self._followers = Followers(store, lease)
        self._looks = SharedLooks()
        notes = Notes(store, lambda: self._tick(""))  # No model has that name.
        self.consult, self.post = notes.consult, notes.post
        self._ranks, self._gathering = Ranks(store, lease), threading.Lock()

    def announce(self, request: pb.AnnounceRequest) -> pb.AnnounceReply:
        check_announcement(request)
        if request.holder.HasField("rank") and not request.record.stamp:
            with self._gathering:
                outcome, record = self._gather(request)
        else:
            holders = [request.holder] if request.HasField("holder") else []
            outcome, record = self._enter(request.record, holders)
            self._readers.leave(record.name, request.holder.id)
        return pb.AnnounceReply(
            outcome=outcome,
            record=record,
            heartbeat_seconds=self._heartbeat,
            since=request.holder.rank.since,
        )

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatReply:
        forgotten = []
        for claim in request.claims:
            record = self.record(claim.name)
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
            if claim.HasField("rank"):
                with self._gathering:  # Or the last rank could list it just after it has gone.
                    self._ranks.remove(claim.name, claim.rank, claim.holder_id)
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
        self._ranks.retire(name.model, name.version, tombstone.stamp)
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
        reply = watch(
            self._store, prefixes, request.wait_seconds, look, lambda r: r.tag != request.seen_tag
        )
        if not reply.version.holders:
            reply.incomplete.extend(self._ranks.incomplete(name.model, name.version, name.variant))
        return reply

    def join(self, request: pb.JoinRequest) -> pb.JoinReply:
        name = checked_name(request.name.model, request.name.version, request.name.variant)
        check_holder(request.reader, listens=bool(request.reader.transports))
        check_text("content id", request.reader.reading.content)

        def holders() -> Sequence[pb.Holder]:
            record = self.record(name)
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
            question = (model, request.after, request.after_stamp)
            return self._looks.ask(question, lambda: self._next(*question))

        prefixes = (key_of("records", model),)
        return watch(
            self._store, prefixes, request.wait_seconds, look, lambda r: r.HasField("record")
        )

    def list(self, request: pb.ListRequest) -> pb.ListReply:
        scope = [request.model] if request.model else []
        versions = self._versions(*scope)
        for version in versions:
            version.readers.extend(self._readers.of(version.record.name, version.record.content))
        return pb.ListReply(versions=[*versions, *self._ranks.incomplete(*scope)])

    def follow(self, request: pb.FollowRequest) -> pb.FollowReply:
        for follower in request.followers:
            self._followers.note(follower)
        return pb.FollowReply(heartbeat_seconds=self._heartbeat)

    def tally(self, request: pb.TallyRequest) -> pb.TallyReply:
        claim = request.claim
        name = checked_name(claim.name.model, claim.name.version, claim.name.variant)
        if claim.HasField("rank"):
            check_rank(claim.rank)

        def look() -> pb.TallyReply:
            retired = self._tombstone(name.model, name.version).stamp
            if 0 < (claim.stamp or claim.rank.since) <= retired:
                return pb.TallyReply(retired=True)
            if not (stamp := claim.stamp or self._stamp_of(claim)):
                return pb.TallyReply()
            if request.HasField("count"):
                return pb.TallyReply(
                    done=self._followers.finished(name.model, stamp) >= request.count
                )
            return pb.TallyReply(
                done=not any(self._followers.awaited(name, stamp, request.client_id))
            )

        prefixes = (
            record_key(name),
            holder_key(name, claim.holder_id),
            key_of("tombstones", name.model, name.version),
            *self._followers.prefixes(name.model),
        )
        reply = watch(
            self._store, prefixes, request.wait_seconds, look, lambda r: r.done or r.retired
        )
        if not reply.done:
            self._explain(request, reply)
        return reply

    def grant(self, request: pb.GrantRequest) -> pb.Grants:
        """Without rules there are none, and peers prove the token."""
        check_text("model", request.model)
        return pb.Grants()

    def _next(self, model: str, after: str, stamp: int) -> pb.NextReply:
        records = [record for record in self._records(model) if not record.name.variant]
        if after and not stamp:
            live = (record.stamp for record in records if record.name.version == after)
            entry = self._store.get(key_of("stamps", model, after))
            stamp = next(live, int(entry.value) if entry else 0)
        # One that is still incomplete will be no earlier than any of its ranks.
        runs = self._ranks.incomplete(model, after, "") if after and not stamp else []
        floor = max((holder.rank.since for run in runs for holder in run.holders), default=stamp)
        later = (record for record in reversed(records) if record.stamp > floor)
        newest = next(filter(self._has_source, later), None)
        return pb.NextReply(record=newest, after_stamp=stamp, floor=floor)

    def _has_source(self, record: pb.Record) -> bool:
        """A worker that joins between two steps must wait for the next, and not for the last."""
        if record.content == storage_content(record.name.version):
            return True
        contents = {holder.rank.content for holder in self._holders_of(record)}
        return "" in contents or (bool(contents) and contents >= {s.content for s in record.shares})

    def _explain(self, request: pb.TallyRequest, reply: pb.TallyReply) -> None:
        claim, name = request.claim, request.claim.name
        if stamp := claim.stamp or self._stamp_of(claim):
            reply.finished = self._followers.finished(name.model, stamp)
            reply.awaited[:] = islice(
                self._followers.awaited(name, stamp, request.client_id), _MAX_NAMED
            )
        for version in self._ranks.incomplete(name.model, name.version, name.variant):
            if version.record.run == claim.rank.run:
                reply.missing_ranks[:] = version.missing_ranks

    def _stamp_of(self, claim: pb.Claim) -> int:
        """For one who has yet to hear of its record. 0 while there is none."""
        if (record := self.record(claim.name)) is None:
            return 0
        return record.stamp if not claim.HasField("rank") or self._is_of(record, claim) else 0

    def _is_of(self, record: pb.Record, claim: pb.Claim) -> bool:
        """Whether the rank was among those that completed it, or has been listed for it since."""
        if not has_share(record, claim.rank):
            return False
        was_there = record.run == claim.rank.run and claim.rank.since <= record.stamp
        return was_there or self._store.get(holder_key(claim.name, claim.holder_id)) is not None

    def _gather(self, request: pb.AnnounceRequest) -> _Verdict:
        name, rank = request.record.name, request.holder.rank
        retired = self._tombstone(name.model, name.version).stamp
        rank.since = rank.since or self._tick(name.model)
        if rank.since <= retired:
            return pb.AnnounceReply.RETIRED, request.record
        if (current := self.record(name)) is not None:
            if self._is_of(current, pb.Claim(name=name, holder_id=request.holder.id, rank=rank)):
                if self._store.renew(holder_key(name, request.holder.id), self._lease):
                    self._store.renew(record_key(name), self._grace)
                    return pb.AnnounceReply.ACCEPTED, current
                return self._enter(current, [request.holder])
            matches = has_share(current, rank)
            # A rank of another run belongs only once that is complete too, with the same bytes.
            if (not matches or current.run == rank.run) and self._holders_of(current):
                if matches:
                    return self._enter(current, [request.holder])
                return pb.AnnounceReply.TAKEN, current
        try:
            run = self._ranks.add(request, retired)
        except Rivalled:
            return pb.AnnounceReply.RIVALLED, request.record
        if not run:
            return pb.AnnounceReply.INCOMPLETE, request.record
        holders = [each.holder for each in run]
        # The ranks keep their stamps, so completing again in a new store keeps the order.
        verdict = self._enter(record_of(run), holders, max(h.rank.since for h in holders))
        for holder in holders:
            self._ranks.remove(name, holder.rank, holder.id)
        return verdict

    def _enter(self, offered: pb.Record, holders: Sequence[pb.Holder], stamp: int = 0) -> _Verdict:
        """List holders under a record. `stamp` is proposed for one that is new."""
        name = offered.name
        while True:
            entry = self._store.get(record_key(name))
            retired = self._tombstone(name.model, name.version).stamp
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
                self._store.swap(stamp_key, None, b"%d" % record.stamp, _HISTORY_SECONDS)
            if record.shares:
                record.nbytes = min(record.nbytes, offered.nbytes)
            for holder in holders:
                holder.stamp = record.stamp
                listing = holder.SerializeToString()
                self._store.swap(holder_key(name, holder.id), None, listing, self._lease)
            revision, value = entry.revision if entry else ABSENT, record.SerializeToString()
            if self._store.swap(record_key(name), revision, value, self._grace):
                return outcome, record

    def _decide(
        self,
        offered: pb.Record,
        current: pb.Record | None,
        retired: int,
        holders: Sequence[pb.Holder],
        proposed: int,
    ) -> _Verdict:
        accepted, model = pb.AnnounceReply.ACCEPTED, offered.name.model
        if 0 < (offered.stamp or proposed) <= retired:
            return pb.AnnounceReply.RETIRED, offered
        if current is not None and offered.stamp <= current.stamp:
            if offered.content == current.content:
                return accepted, current
            ours = {holder.id for holder in holders}
            if offered.stamp or any(h.id not in ours for h in self._holders_of(current)):
                return pb.AnnounceReply.TAKEN, current
        record = pb.Record()
        record.CopyFrom(offered)
        if not record.stamp and (current is None or proposed > current.stamp):
            record.stamp = proposed
        latest = self._tick(model, record.stamp)
        record.stamp = record.stamp or latest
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

    def record(self, name: pb.Name) -> pb.Record | None:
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
