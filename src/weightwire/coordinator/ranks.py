"""The ranks of versions that are not complete yet, and the record that they make once they are.

They are kept apart from the holders, so no reader sees them or is woken by them. Ranks of different
runs never meet.
"""

import random
from collections import defaultdict
from collections.abc import Sequence

from cachetools import LRUCache

from weightwire.coordinator.keys import key_of, rank_key
from weightwire.coordinator.stores.base import Store
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import ranks_content


class Rivalled(Exception):
    """Its run contradicts this rank."""


class Ranks:
    """Each waits as its own announcement. `add` is called by one thread at a time."""

    def __init__(self, store: Store, lease: float) -> None:
        self._store, self._lease = store, lease
        # While one rank is known to be missing, there is no need to list the others.
        self._awaited: LRUCache[tuple[str, int], int] = LRUCache(1024)

    def add(self, request: pb.AnnounceRequest, retired: int) -> Sequence[pb.AnnounceRequest]:
        """Returns the whole run, in order, if this completes it."""
        name, rank = request.record.name, request.holder.rank
        key, run = rank_key(name, rank.run, rank.number), rank_key(name, rank.run)
        if (entry := self._store.get(key)) is not None:
            rival = pb.AnnounceRequest.FromString(entry.value).holder.rank
            if rival.since > retired and rival.content != rank.content:
                raise Rivalled
        self._store.swap(key, None, request.SerializeToString(), self._lease)
        awaited = self._awaited.get(job := (run, rank.world_size))
        if awaited is not None and not self._store.get(rank_key(name, rank.run, awaited)):
            return []
        present = [each for each in self._under(run) if each.holder.rank.since > retired]
        if any(each.holder.rank.world_size != rank.world_size for each in present):
            self._store.swap(key, None, None)
            raise Rivalled
        if missing := _missing(present):
            self._awaited[job] = random.choice(missing)
            return []
        self._awaited.pop(job, None)
        return sorted(present, key=lambda each: each.holder.rank.number)

    def remove(self, name: pb.Name, rank: pb.Rank, holder_id: str) -> None:
        entry = self._store.get(rank_key(name, rank.run, rank.number))
        if entry and pb.AnnounceRequest.FromString(entry.value).holder.id == holder_id:
            self._store.swap(entry.key, entry.revision, None)

    def retire(self, model: str, version: str, stamp: int) -> None:
        for entry in self._store.list(key_of("ranks", model, version)):
            if pb.AnnounceRequest.FromString(entry.value).holder.rank.since <= stamp:
                self._store.swap(entry.key, entry.revision, None)

    def incomplete(self, *scope: str) -> list[pb.Version]:
        """One for each run, oldest first."""
        runs = defaultdict(list)
        for each in self._under(key_of("ranks", *scope)):
            runs[rank_key(each.record.name, each.holder.rank.run)].append(each)
        versions = [
            pb.Version(
                record=_outline(run),
                holders=[each.holder for each in run],
                variants=[run[0].record.name.variant],
                missing_ranks=missing,
            )
            for run in runs.values()
            if (missing := _missing(run))
        ]
        return sorted(versions, key=lambda v: min(holder.rank.since for holder in v.holders))

    def _under(self, prefix: str) -> list[pb.AnnounceRequest]:
        return [pb.AnnounceRequest.FromString(entry.value) for entry in self._store.list(prefix)]


def record_of(run: Sequence[pb.AnnounceRequest]) -> pb.Record:
    """The run's name is not in the content id, so the same bytes from another run match it."""
    record = _outline(run)
    for each in run:
        record.shares.add(manifest=each.holder.manifest, content=each.holder.rank.content)
    record.content = ranks_content(share.content for share in record.shares)
    return record


def has_share(record: pb.Record, rank: pb.Rank) -> bool:
    shares = record.shares
    return len(shares) == rank.world_size and shares[rank.number].content == rank.content


def _outline(run: Sequence[pb.AnnounceRequest]) -> pb.Record:
    """Its size is an upper bound, until a reader has seen the manifests and corrects it."""
    run = sorted(run, key=lambda each: each.holder.rank.number)
    held = {each.holder.manifest: each.holder.nbytes for each in run}
    whole = {each.holder.rank.catalog: each.record.nbytes for each in run}
    return pb.Record(
        name=run[0].record.name,
        run=run[0].holder.rank.run,
        nbytes=min(sum(held.values()), sum(whole.values())),
        metadata_json=next(filter(None, (each.record.metadata_json for each in run)), ""),
        base=next(filter(None, (each.record.base for each in run)), ""),
    )


def _missing(run: Sequence[pb.AnnounceRequest]) -> list[int]:
    world_size = max((each.holder.rank.world_size for each in run), default=1)
    return sorted(set(range(world_size)) - {each.holder.rank.number for each in run})
