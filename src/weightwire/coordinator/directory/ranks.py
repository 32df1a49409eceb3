"""The ranks of versions that are not complete yet, and the record that they make once they are.

They are kept apart from the holders, so no reader sees them or is woken by them. Ranks of different
runs never meet.
"""

import random
from collections import defaultdict
from collections.abc import Sequence

from weightwire.coordinator.directory.memo import Memo
from weightwire.coordinator.keys import key_of, rank_key
from weightwire.coordinator.stores.base import ABSENT, Store
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import ranks_content


class Rivalled(Exception):
    """Its run contradicts this rank."""


class Ranks:
    """Each waits as its own announcement. It is written first, so the last to come sees all."""

    def __init__(self, store: Store, lease: float) -> None:
        self._store, self._lease = store, lease
        # While one rank is known to be missing, there is no need to list the others.
        self._awaited: Memo[int | None] = Memo(lease)

    def add(self, request: pb.AnnounceRequest, retired: int) -> None:
        name, rank = request.record.name, request.holder.rank
        if self._awaited.get(_job(name, rank)) is None:
            sizes = {each.holder.rank.world_size for each in self._present(name, rank, retired)}
            if sizes - {rank.world_size}:
                raise Rivalled
        key, value = rank_key(name, rank.run, rank.number), request.SerializeToString()
        while True:
            if (entry := self._store.get(key)) is not None:
                rival = pb.AnnounceRequest.FromString(entry.value).holder.rank
                is_alike = (rival.content, rival.world_size) == (rank.content, rank.world_size)
                if rival.since > retired and not is_alike:
                    raise Rivalled
                if entry.value == value and self._store.renew(key, self._lease):
                    return
            if self._store.swap(key, entry.revision if entry else ABSENT, value, self._lease):
                return

    def whole_run(self, name: pb.Name, rank: pb.Rank, retired: int) -> list[pb.AnnounceRequest]:
        """In order. Empty while any is missing."""
        awaited = self._awaited.get(job := _job(name, rank))
        if awaited is not None and not self._store.get(rank_key(name, rank.run, awaited)):
            return []
        present = self._present(name, rank, retired)
        run = [each for each in present if each.holder.rank.world_size == rank.world_size]
        missing = _missing(run)
        self._awaited.put(job, random.choice(missing) if missing and run else None)
        return [] if missing else sorted(run, key=lambda each: each.holder.rank.number)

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

    def _present(self, name: pb.Name, rank: pb.Rank, retired: int) -> list[pb.AnnounceRequest]:
        run = self._under(rank_key(name, rank.run))
        return [each for each in run if each.holder.rank.since > retired]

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


def _job(name: pb.Name, rank: pb.Rank) -> str:
    return f"{rank_key(name, rank.run)}{rank.world_size}"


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
