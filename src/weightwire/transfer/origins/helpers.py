"""A head's side of sharing a remote origin: whom it asks for what. See `fabric/storage_sharing`.

Each helper is more sources in the same schedule, so a fast one does more, and the pieces of
one that dies or pauses go back on the queue. What a member owns has a source of its own, even where
that member is the head itself: all heads then ask an owner for its ranges at the same pace, and so
find them while it still has them.
"""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from weightwire.fabric.storage_connections import ConnectionTuner
from weightwire.fabric.storage_sharing import (
    MIN_SHARED_BYTES,
    all_have_come,
    choose_helpers,
    heads_overlap,
    is_head,
    owners_of,
)
from weightwire.fabric.swarm_members import is_complete
from weightwire.layout.columns import Bools, Ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import Plan
from weightwire.layout.slices import Selection
from weightwire.memory.digests import Digests
from weightwire.memory.window import Window
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.protocol.peer_pb2 import Progress
from weightwire.transfer.discovery.roster import Roster
from weightwire.transfer.node import Node
from weightwire.transfer.origins.helper_service import OWNED, SPARE, TRANSPORTS
from weightwire.transfer.origins.storage_source import StorageSource
from weightwire.transfer.reading.dialer import Dialer
from weightwire.transfer.reading.peer_source import PeerSource
from weightwire.transfer.reading.source import Share, Source, Stuck
from weightwire.transfer.serving.relay import Relay
from weightwire.transport.channel import LinkError

_HELPER_LANES = 8
_LEAST_LANES = 2
# A rank that cuts slices waits this long for the others, or they would all read those ranges.
_LEAST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 10.0
_BYTES_PER_SECOND_OF_WAIT = 4e9
_OUR_OWN = StorageSource.id + OWNED


class HelperSource(PeerSource):
    """Its "not yet" means that it is reading, so the piece stays with it."""

    storage_latency = 0.0

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        digests = super().read(selection, window, writing)
        self.latency = max(self.latency, self.storage_latency)  # Its own wait is about ours.
        return digests

    def _give_way(self, progress: Progress) -> None:
        """It gives up by itself, when storage has kept it waiting for too long."""


@dataclass(frozen=True, eq=False)
class _Parcels:
    """Those that must come from the origin."""

    plan: Plan
    peers: frozenset[Manifest]
    numbers: Ints
    sparse: Bools
    lots: Ints
    spans: Ints

    @cached_property
    def widest(self) -> int:
        return int(self.spans.max(initial=0))


class _Deal(NamedTuple):
    parcels: _Parcels
    owners: tuple[str, ...]
    spare: frozenset[str]  # The sources that take what has no owner.
    overlap: bool
    waiting: bool


class Helpers:
    """Lanes call `heard`. All else runs on the pull's own thread."""

    def __init__(
        self, node: Node, roster: Roster, relay: Relay, timeout: float, wake: Callable[[], None]
    ) -> None:
        self._dialer = Dialer(node, relay, timeout, wake, HelperSource, TRANSPORTS)
        self._node, self._roster = node, roster
        self._readers: dict[str, Holder] = {}  # One that has finished stays while it helps.
        self._own: StorageSource | None = None
        self._failed: set[str] = set()
        self._waits_until: float | None = None
        self._deal: _Deal | None = None
        self._parcels: _Parcels | None = None
        self._shares: dict[str, Share] = {}
        self._tuner, self._lock = ConnectionTuner(), threading.Lock()

    @property
    def fallbacks(self) -> list[str]:
        stories = dict.fromkeys(self._dialer.fallbacks)
        return [f"as a reader of storage, {story}" for story in stories]

    def open_sources(self) -> list[Source]:
        return [*self._dialer.open.values(), *filter(None, [self._own])]

    def tend(self, storage: StorageSource, plan: Plan, peers: frozenset[Manifest]) -> list[Source]:
        """Returns more sources to read from now. Each has a `share_of`, and so has `storage`.

        What `peers` have is left to them.
        """
        if not storage.stored.remote:
            return []
        nbytes, parcels = storage.manifest.nbytes, self._survey(storage, plan, peers)
        has_sparse = parcels.sparse.any()
        is_shared = self._roster.is_seated and nbytes >= MIN_SHARED_BYTES
        # One view for both: owners chosen before the last rank came must not pass for final.
        members = self._roster.swarm.members
        helpers = self._muster(storage, members) if is_shared else []
        overlap = heads_overlap(self._readers.values(), nbytes)
        owners = self._working(storage, helpers if overlap or has_sparse else [], OWNED)
        spare = self._working(
            storage, [] if overlap else [m for m in helpers if not is_head(m)], SPARE
        )
        if (overlap or has_sparse) and not owners:
            owners = [storage.id if _OUR_OWN in self._failed else _OUR_OWN]
        if _OUR_OWN in owners:
            self._own = self._own or storage.twin(_OUR_OWN)
        waiting = is_shared and bool(has_sparse) and self._waits(members, nbytes)
        deal = _Deal(parcels, tuple(owners), frozenset([storage.id, *spare]), overlap, waiting)
        if deal != self._deal:
            self._deal, self._shares = deal, self._share_out(storage, deal)
        others = [source for source in self.open_sources() if source.id in self._shares]
        self._tune(storage, others, deal)
        return others

    def share_of(self, source: Source) -> Share | None:
        """`None` for a source that takes whatever it has."""
        return self._shares.get(source.id)

    def heard(self, source: Source, nbytes: int) -> None:
        if source.id in self._shares:
            with self._lock:
                self._tuner.heard(nbytes, time.monotonic())

    def drop(self, source: Source, error: LinkError | None) -> None:
        if source is self._own:
            self._own = None
            source.close()
        else:
            self._dialer.drop(source.id, error)
        if error is not None:
            self._failed.add(source.id)

    def close(self) -> None:
        self._dialer.close()
        if self._own is not None:
            self.drop(self._own, None)
        self._roster.watch_readers(False)
        self._deal = self._parcels = None
        self._shares = {}

    def _muster(self, storage: StorageSource, members: Mapping[str, Holder]) -> list[Holder]:
        roster, dialer, known = self._roster, self._dialer, set(self._dialer.open)
        roster.watch_readers(True)
        self._node.remember_manifest(storage.manifest)
        dialer.collect()
        for helper in [dialer.open[each] for each in dialer.open.keys() - known]:
            if helper.manifest != storage.manifest:
                self.drop(helper, Stuck("it finds other files there", lasting=True))
        helping = {source.rpartition("/")[0] for source in dialer.in_hand()}
        kept = {i: reader for i, reader in self._readers.items() if i in helping}
        now = {i: member for i, member in members.items() if not is_complete(member)}
        self._readers = kept | now | {roster.me.id: roster.me}
        return choose_helpers(self._readers.values())

    def _working(self, storage: StorageSource, members: list[Holder], role: str) -> list[str]:
        """Dial them in this role. Returns the sources that are open, or should be in a moment."""
        dialer, content, sources = self._dialer, self._roster.record.content, []
        for member in members:
            if member.id == self._roster.me.id:
                sources.append(storage.id + role)
                continue
            (listing := Holder()).CopyFrom(member)
            listing.id += role
            dialer.dial(listing, content, self._node.settings.dial_timeout)
            sources.append(listing.id)
        due = (dialer.in_hand() - dialer.shunned() | {_OUR_OWN}) - self._failed
        return [source for source in sources if source in due or source in dialer.open]

    def _waits(self, members: Mapping[str, Holder], nbytes: int) -> bool:
        now = time.monotonic()
        if self._waits_until is None:
            seconds = max(nbytes / _BYTES_PER_SECOND_OF_WAIT, _LEAST_WAIT_SECONDS)
            self._waits_until = now + min(seconds, _LONGEST_WAIT_SECONDS)
        if all_have_come([self._roster.me, *members.values()], nbytes):
            self._waits_until = now
        return now < self._waits_until

    def _tune(self, storage: StorageSource, others: list[Source], deal: _Deal) -> None:
        busy = [each for each in (storage, *others) if len(self._shares[each.id].parcels)]
        most = self._node.settings.storage_connections
        cells = self._node.cells  # An owner's are presumably like ours.
        widest = max(cells.cell_bytes, deal.parcels.widest)
        owned = min(most, _HELPER_LANES, max(cells.bytes_in_flight // widest, 1))
        own = {storage.id: most} | dict.fromkeys(deal.owners, owned)
        limits = [own.get(each.id, min(most, _HELPER_LANES)) for each in busy]
        with self._lock:
            even = max(-(-most * self._tuner.scale // max(len(busy), 1)), _LEAST_LANES)
            for source, limit in zip(busy, limits, strict=True):
                source.lanes = min(even, limit)
            lanes = sum(source.lanes for source in busy)
            has_help = any(isinstance(source, HelperSource) for source in busy)
            self._tuner.runs(lanes, has_help and lanes < sum(limits))
        for source in (storage, *others):
            assert isinstance(source, HelperSource | StorageSource)
            source.wanted_by_others = deal.overlap
            if isinstance(source, HelperSource):
                source.storage_latency = storage.stored.place.latency
                source.portion_bytes = source.max_piece_bytes

    def _share_out(self, storage: StorageSource, deal: _Deal) -> dict[str, Share]:
        parcels = deal.parcels
        owned, owner = parcels.sparse | deal.overlap, owners_of(parcels.lots, len(deal.owners))
        shares = {}
        for source in {*deal.owners, *deal.spare}:
            takes, limit = ~owned & (source in deal.spare), storage.max_piece_bytes
            if source in deal.owners and not deal.waiting:
                takes |= owned & (owner == deal.owners.index(source))
                limit = self._node.cells.cell_bytes
            shares[source] = Share(parcels.numbers[takes], parcels.spans[takes], limit)
        return shares

    def _survey(self, storage: StorageSource, plan: Plan, peers: frozenset[Manifest]) -> _Parcels:
        if self._parcels is None or (self._parcels.plan, self._parcels.peers) != (plan, peers):
            stored, supply = storage.stored, plan.supply(storage.manifest)
            start, end = supply.slices.span(stored.manifest)
            sparse = stored.sparse(stored.placement.extents(supply.slices)) & (supply.block < 0)
            lots = stored.lot_at(stored.placement.regions.address[supply.slices.row] + start)
            spans, left = np.where(sparse, end - start, supply.nbytes), np.ones(len(plan), bool)
            for held in peers:
                left[plan.supply(held).parcels] = False
            at = left[supply.parcels]
            self._parcels = _Parcels(
                plan, peers, supply.parcels[at], sparse[at], lots[at], spans[at]
            )
        return self._parcels
