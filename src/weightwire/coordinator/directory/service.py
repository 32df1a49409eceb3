"""The coordinator's calls, above any store. Several coordinators may share one, with no leader."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import xxhash

from weightwire.coordinator.directory import checks
from weightwire.coordinator.directory.clock import Clock
from weightwire.coordinator.directory.completion import Completion
from weightwire.coordinator.directory.followers import Followers
from weightwire.coordinator.directory.loads import Loads
from weightwire.coordinator.directory.notes import Notes
from weightwire.coordinator.directory.pace import Pace
from weightwire.coordinator.directory.ranks import Ranks
from weightwire.coordinator.directory.readers import Readers, as_seen_from
from weightwire.coordinator.directory.records import Records
from weightwire.coordinator.directory.recovery import Recovery
from weightwire.coordinator.directory.views import Views
from weightwire.coordinator.directory.watching import SharedLooks, watch
from weightwire.coordinator.keys import above, holder_key, key_of, record_key
from weightwire.coordinator.rpc.threads import computing
from weightwire.coordinator.stores.base import Store
from weightwire.fabric.swarm_excerpts import FEW_MEMBERS, some_holders
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.directory_client import FIRST_FOLLOW_SECONDS
from weightwire.protocol.names import check_text, checked_name, storage_content

_MAX_NAMED = 64


class Directory:
    """Has one method for each call of the Coordinator service."""

    def __init__(self, store: Store, lease: float) -> None:
        self._store, self._pace, clock = store, Pace(lease), Clock(store)
        self._records, self._ranks = Records(store, lease, clock), Ranks(store, lease)
        self._completion = Completion(store, lease, clock, self._records, self._ranks)
        self._views = Views(store, self._records.named)
        self._readers = Readers(store, lease, self._views)
        self._recovery, self._looks = Recovery(store, lease), SharedLooks()
        self._followers, self._loads = Followers(store, lease, self._recovery), Loads(store, lease)
        notes = Notes(store, lambda: clock.tick(""))  # No model has that name.
        self.consult, self.post, self.record = notes.consult, notes.post, self._records.named

    def announce(self, request: pb.AnnounceRequest) -> pb.AnnounceReply:
        checks.check_announcement(request)
        if request.holder.HasField("rank") and not request.record.stamp:
            outcome, record = self._completion.announce(request)
        else:
            holders = [request.holder] if request.HasField("holder") else []
            outcome, record = self._records.enter(request.record, holders)
            self._readers.leave(record.name, request.holder.id)
        self._loads.remove(record.name, request.holder.id)  # Its listing has a later one.
        return pb.AnnounceReply(
            outcome=outcome,
            record=record,
            heartbeat_seconds=self._pace.seconds,
            since=request.holder.rank.since,
        )

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatReply:
        checks.check_claims(request.claims)
        checks.check_followers(request.followers)
        self._pace.note_beat()
        forgotten, load = [], request.load if request.HasField("load") else None
        with computing():
            for claim in request.claims:
                name, record = claim.name, self.record(claim.name)
                if (
                    record
                    and record.stamp == claim.stamp
                    and self._records.renew(name, claim.holder_id)
                ):
                    self._loads.note(name, claim.holder_id, load)
                else:
                    forgotten.append(claim.holder_id)
        for follower in request.followers:
            self._followers.note(follower)
        return pb.HeartbeatReply(forgotten=forgotten, heartbeat_seconds=self._pace.seconds)

    def withdraw(self, request: pb.WithdrawRequest) -> pb.Empty:
        checks.check_claims(request.claims)
        for claim in request.claims:
            if claim.HasField("rank"):
                self._completion.withdraw(claim)
            self._store.swap(holder_key(claim.name, claim.holder_id), None, None)
            self._loads.remove(claim.name, claim.holder_id)
        return pb.Empty()

    def retire(self, request: pb.RetireRequest) -> pb.Empty:
        name = checked_name(request.model, request.version)
        check_text("request's id", request.request_id, may_be_empty=True)
        self._ranks.retire(name.model, name.version, self._records.retire(name, request.request_id))
        return pb.Empty()

    def find(self, request: pb.FindRequest) -> pb.FindReply:
        checks.check_name(name := request.name)
        if request.HasField("follower"):
            request.follower.model = name.model  # The one that the caller may read.
            checks.check_followers([request.follower])
            self._followers.note(request.follower, 2 * FIRST_FOLLOW_SECONDS)

        def look() -> pb.FindReply:
            with computing():
                return self._find(request)

        prefixes = (record_key(name), holder_key(name))
        reply = watch(
            self._store, prefixes, request.wait_seconds, look, lambda r: r.tag != request.seen_tag
        )
        as_seen_from(request.network, reply.version.holders)
        reply.recovering = self._recovery.seconds_left > 0
        if not reply.version.holders:
            reply.incomplete.extend(self._ranks.incomplete(name.model, name.version, name.variant))
        return reply

    def join(self, request: pb.JoinRequest) -> pb.JoinReply:
        checks.check_name(request.name)
        checks.check_holder(request.reader, listens=bool(request.reader.transports))
        check_text("content id", request.reader.reading.content)
        with computing():
            return self._readers.join(request)

    def leave(self, request: pb.Claim) -> pb.Empty:
        checks.check_claims([request])
        self._readers.leave(request.name, request.holder_id)
        return pb.Empty()

    def next(self, request: pb.NextRequest) -> pb.NextReply:
        model = check_text("model", request.model)
        check_text("version", request.after, may_be_empty=True)

        def look() -> pb.NextReply:
            question = (model, request.after, request.after_stamp)
            return self._looks.ask(question, lambda: self._next(*question))

        prefixes = (key_of("records", model),)
        return self._recovery.watch(
            prefixes, request.wait_seconds, look, lambda r: r.HasField("record")
        )

    def list(self, request: pb.ListRequest) -> pb.ListReply:
        scope = [check_text("model", request.model)] if request.model else []
        versions = self._versions(*scope)
        self._loads.apply(versions, *scope)
        for version in versions:
            version.readers.extend(self._readers.of(version.record.name, version.record.content))
        return pb.ListReply(versions=[*versions, *self._ranks.incomplete(*scope)])

    def follow(self, request: pb.FollowRequest) -> pb.FollowReply:
        checks.check_followers(request.followers)
        for follower in request.followers:
            self._followers.note(follower)
        self._pace.note_beat()
        return pb.FollowReply(heartbeat_seconds=self._pace.seconds)

    def tally(self, request: pb.TallyRequest) -> pb.TallyReply:
        claim = request.claim
        checks.check_claims([claim])
        self._recovery.note_caller(request.connected_seconds)
        name = claim.name

        def look() -> pb.TallyReply:
            retired = self._records.retired(name)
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
        reply = self._recovery.watch(
            prefixes, request.wait_seconds, look, lambda r: r.done or r.retired
        )
        if not reply.done:
            self._explain(request, reply)
        return reply

    def grant(self, request: pb.GrantRequest) -> pb.Grants:
        """Without rules there are none, and peers prove the token."""
        check_text("model", request.model)
        return pb.Grants()

    def _find(self, request: pb.FindRequest) -> pb.FindReply:
        name, reply = request.name, pb.FindReply()
        version, records, listed = reply.version, self._records.under(name.model, name.version), 0
        if (record := next((each for each in records if each.name == name), None)) is not None:
            version.record.CopyFrom(record)
            version.variants[:] = sorted(each.name.variant for each in records)
            with self._views.of(name, record.content, record) as view:
                if request.few and len(view.holders) > FEW_MEMBERS:
                    version.holders.extend(some_holders(view.swarm))
                else:
                    version.holders.extend(view.holders[each] for each in sorted(view.holders))
                version.omitted, listed = len(view.holders) - len(version.holders), view.tag
        # Without loads, which change all the time and are no news to one who waits.
        news = (version.record.stamp, listed, list(version.variants), bool(version.omitted))
        reply.tag = xxhash.xxh3_64_hexdigest(repr(news).encode())
        return reply

    def _next(self, model: str, after: str, stamp: int) -> pb.NextReply:
        records = [record for record in self._records.under(model) if not record.name.variant]
        if after and not stamp:
            live = (record.stamp for record in records if record.name.version == after)
            entry = self._store.get(key_of("stamps", model, after))
            stamp = next(live, int(entry.value) if entry else 0)
        if after and not stamp and self._recovery.seconds_left:
            return pb.NextReply()  # Those that are back already may be earlier.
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
        lacking = {share.content for share in record.shares}
        for holder in self._records.holders_of(record):
            lacking.discard(holder.rank.content)
            if not (holder.rank.content and lacking):
                return True
        return False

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
        return (
            record.stamp
            if not claim.HasField("rank") or self._completion.is_of(record, claim)
            else 0
        )

    def _versions(self, *scope: str) -> Sequence[pb.Version]:
        records = self._records.under(*scope)
        holders = defaultdict(list)
        for entry in self._store.list(key_of("holders", *scope)):
            holder = pb.Holder.FromString(entry.value)
            holders[above(entry.key), holder.stamp].append(holder)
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
