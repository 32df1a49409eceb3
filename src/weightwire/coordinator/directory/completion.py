"""A version of several ranks gets its record only when all ranks of one run hold it at once.

Several coordinators may complete one run together. They make the same record from it.
"""

import threading

from weightwire.coordinator.directory.clock import Clock
from weightwire.coordinator.directory.ranks import Ranks, Rivalled, has_share, record_of
from weightwire.coordinator.directory.records import Records, Verdict
from weightwire.coordinator.keys import holder_key, key_of
from weightwire.coordinator.stores.base import Store
from weightwire.protocol import coordinator_pb2 as pb

_LOCKS = 64


class Completion:
    def __init__(
        self, store: Store, lease: float, clock: Clock, records: Records, ranks: Ranks
    ) -> None:
        self._store, self._lease, self._clock = store, lease, clock
        self._records, self._ranks = records, ranks
        # Only so that ranks that arrive together do not each list all the others.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def announce(self, request: pb.AnnounceRequest) -> Verdict:
        name, rank = request.record.name, request.holder.rank
        retired = self._records.retired(name)
        rank.since = rank.since or self._clock.tick(name.model)
        if rank.since <= retired:
            return pb.AnnounceReply.RETIRED, request.record
        if (verdict := self._by_record(request)) is not None:
            return verdict
        try:
            self._ranks.add(request, retired)
        except Rivalled:
            return pb.AnnounceReply.RIVALLED, request.record
        with self._locks[hash((name.model, name.version, name.variant)) % _LOCKS]:
            if run := self._ranks.whole_run(name, rank, retired):
                return self._complete(name, run)
        if (verdict := self._by_record(request)) is not None:  # Another has just completed it.
            self._ranks.remove(name, rank, request.holder.id)
        return verdict or (pb.AnnounceReply.INCOMPLETE, request.record)

    def withdraw(self, claim: pb.Claim) -> None:
        """Before its listing is removed. The mark is for one who is about to write that."""
        self._store.swap(_mark_key(claim.name, claim.holder_id), None, b"gone", self._lease)
        self._ranks.remove(claim.name, claim.rank, claim.holder_id)

    def is_of(self, record: pb.Record, claim: pb.Claim) -> bool:
        """Whether the rank was among those that completed it, or has been listed for it since."""
        if not has_share(record, claim.rank):
            return False
        was_there = record.run == claim.rank.run and claim.rank.since <= record.stamp
        return was_there or self._store.get(holder_key(claim.name, claim.holder_id)) is not None

    def _by_record(self, request: pb.AnnounceRequest) -> Verdict | None:
        """`None` if no record decides, so that it has to wait for its run."""
        name, holder, rank = request.record.name, request.holder, request.holder.rank
        if (current := self._records.named(name)) is None:
            return None
        if self.is_of(current, pb.Claim(name=name, holder_id=holder.id, rank=rank)):
            if self._records.renew(name, holder.id):
                return pb.AnnounceReply.ACCEPTED, current
            return self._records.enter(current, [holder])
        matches = has_share(current, rank)
        # A rank of another run belongs only once that is complete too, with the same bytes.
        if (matches and current.run != rank.run) or not any(self._records.holders_of(current)):
            return None
        if matches:
            return self._records.enter(current, [holder])
        return pb.AnnounceReply.TAKEN, current

    def _complete(self, name: pb.Name, run: list[pb.AnnounceRequest]) -> Verdict:
        holders = [each.holder for each in run]
        # The ranks keep their stamps, so completing again in a new store keeps the order.
        verdict = self._records.enter(record_of(run), holders, max(h.rank.since for h in holders))
        gone = {entry.key for entry in self._store.list(_mark_key(name))}
        for holder in holders:
            if _mark_key(name, holder.id) in gone:
                self._store.swap(holder_key(name, holder.id), None, None)
            self._ranks.remove(name, holder.rank, holder.id)
        return verdict


def _mark_key(name: pb.Name, *holder_id: str) -> str:
    return key_of("withdrawn", name.model, name.version, name.variant, *holder_id)
