"""A head's side of sharing a remote origin: whom it asks for which parcels. See `fabric/crew`.

Each of the crew is one more source in the same schedule, so a fast one does more, and the pieces
of one that dies or pauses go back on the queue. Runs on the pull's own thread.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from weightwire.fabric.crew import (
    MIN_SHARED_BYTES,
    all_have_come,
    choose_crew,
    heads_overlap,
    is_head,
    owners_of,
)
from weightwire.fabric.swarm import is_complete
from weightwire.layout.columns import Bools, Ints
from weightwire.layout.plan import Plan
from weightwire.layout.slices import Selection
from weightwire.memory.digests import Digests
from weightwire.memory.window import Window
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.protocol.peer_pb2 import Progress
from weightwire.transfer.dialer import Dialer
from weightwire.transfer.node import Node
from weightwire.transfer.outlet import TRANSPORTS, outlet_id
from weightwire.transfer.peer import PeerSource
from weightwire.transfer.relay import Relay
from weightwire.transfer.roster import Roster
from weightwire.transfer.source import Share, Source, Stuck
from weightwire.transfer.stored import StorageSource
from weightwire.transport.channel import LinkError

_SHARED_LANES = 8
_SHARED_PIECE_BYTES = 4 << 20  # So that all that an owner has in flight is half of what it keeps.
# A rank that cuts slices waits this long for the others, or they would all read those ranges.
_LEAST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 10.0
_BYTES_PER_SECOND_OF_WAIT = 4e9


class Helper(PeerSource):
    """One of the crew. Its "not yet" means that it is reading, so the piece stays with it."""

    storage_latency = 0.0

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        digests = super().read(selection, window, writing)
        self.latency = max(self.latency, self.storage_latency)  # Its own wait is about ours.
        return digests

    def _give_way(self, progress: Progress) -> None:
        """It gives up by itself, when storage has kept it waiting for too long."""


class _Deal(NamedTuple):
    plan: Plan
    owners: tuple[str, ...]
    spare: frozenset[str]  # Those who also take what has no owner.
    overlap: bool
    waiting: bool


class _Parcels(NamedTuple):
    plan: Plan
    numbers: Ints
    sparse: Bools
    lots: Ints
    spans: Ints


class Crew:
    def __init__(
        self, node: Node, roster: Roster, relay: Relay, timeout: float, wake: Callable[[], None]
    ) -> None:
        self.dialer = Dialer(node, relay, timeout, wake, Helper, TRANSPORTS)
        self._node, self._roster = node, roster
        self._readers: dict[
            str, Holder
        ] = {}  # One that has finished stays for as long as it helps.
        self._failed: set[str] = set()
        self._waits_until: float | None = None
        self._deal: _Deal | None = None
        self._parcels: _Parcels | None = None
        self._shares: dict[str, Share] = {}

    @property
    def fallbacks(self) -> list[str]:
        return [f"as a reader of storage, {story}" for story in self.dialer.fallbacks]

    def tend(self, storage: StorageSource, plan: Plan) -> list[Source]:
        """Returns the helpers to read from now. Each has a `share_of`, and so has storage."""
        roster, dialer, nbytes = self._roster, self.dialer, storage.manifest.nbytes
        if not storage.stored.remote:
            return []
        is_shared = roster.is_seated and nbytes >= MIN_SHARED_BYTES
        crew = self._muster(storage) if is_shared else []
        opened = (dialer.open.get(member.id) for member in crew)
        helpers = {source.id: source for source in opened if isinstance(source, Helper)}
        due = dialer.in_hand() - dialer.shunned() - self._failed
        owners = [m.id for m in crew if m.id in helpers or m.id in due or m.id == storage.id]
        deal = _Deal(
            plan,
            tuple(owners or [storage.id]),
            frozenset([storage.id, *(m.id for m in crew if not is_head(m))]),
            is_shared and heads_overlap(self._readers.values(), nbytes),
            is_shared and self._waits(storage, plan),
        )
        if deal != self._deal:
            self._deal, self._shares = deal, self._share_out(storage, deal)
        has_owned = deal.overlap or self._survey(storage, plan).sparse.any()
        most = self._node.settings.storage_connections
        storage.lanes = min(most, _SHARED_LANES) if helpers and has_owned else most
        storage.wanted_by_others = deal.overlap
        for helper in helpers.values():
            helper.lanes, helper.wanted_by_others = min(most, _SHARED_LANES), deal.overlap
            helper.storage_latency = storage.latency
            helper.portion_bytes = helper.max_piece_bytes
        return list(helpers.values())

    def share_of(self, source: Source) -> Share | None:
        """`None` for a source that takes whatever it has."""
        return self._shares.get(source.id)

    def drop(self, source: Source, error: LinkError | None) -> None:
        self.dialer.drop(source.id, error)
        if error is not None:
            self._failed.add(source.id)

    def close(self) -> None:
        self.dialer.close()
        self._roster.watch_readers(False)
        self._deal = self._parcels = None
        self._shares = {}

    def _muster(self, storage: StorageSource) -> list[Holder]:
        """Dial the crew. Returns it, under the ids of its sources."""
        roster, dialer = self._roster, self.dialer
        roster.watch_readers(True)
        self._node.remember_manifest(storage.manifest)
        dialer.collect()
        for helper in list(dialer.open.values()):
            if helper.manifest != storage.manifest and helper.id not in self._failed:
                dialer.condemn(helper.id, Stuck("it finds other files there", lasting=True))
                self.drop(helper, None)
                self._failed.add(helper.id)
        kept = {i: r for i, r in self._readers.items() if outlet_id(i) in dialer.in_hand()}
        now = {i: m for i, m in roster.swarm.members.items() if not is_complete(m)}
        self._readers = kept | now | {roster.me.id: roster.me}
        crew = []
        for reader in choose_crew(self._readers.values()):
            crew.append(member := Holder())
            member.CopyFrom(reader)
            member.id = storage.id if reader.id == roster.me.id else outlet_id(reader.id)
            if member.id != storage.id:
                dialer.dial(member, roster.record.content, self._node.settings.dial_timeout)
        return crew

    def _waits(self, storage: StorageSource, plan: Plan) -> bool:
        now, nbytes, roster = time.monotonic(), storage.manifest.nbytes, self._roster
        if self._waits_until is None:
            seconds = max(nbytes / _BYTES_PER_SECOND_OF_WAIT, _LEAST_WAIT_SECONDS)
            self._waits_until = now + min(seconds, _LONGEST_WAIT_SECONDS)
        if now < self._waits_until and (
            all_have_come([roster.me, *roster.swarm.members.values()], nbytes)
            or not self._survey(storage, plan).sparse.any()
        ):
            self._waits_until = now
        return now < self._waits_until

    def _share_out(self, storage: StorageSource, deal: _Deal) -> dict[str, Share]:
        parcels = self._survey(storage, deal.plan)
        owned, owner = parcels.sparse | deal.overlap, owners_of(parcels.lots, len(deal.owners))
        limit = _SHARED_PIECE_BYTES if owned.any() else storage.max_piece_bytes
        shares = {}
        for source in {*deal.owners, *deal.spare}:
            takes = ~owned & (source in deal.spare)
            if source in deal.owners and not deal.waiting:
                takes |= owned & (owner == deal.owners.index(source))
            shares[source] = Share(parcels.numbers[takes], parcels.spans[takes], limit)
        return shares

    def _survey(self, storage: StorageSource, plan: Plan) -> _Parcels:
        if self._parcels is None or self._parcels.plan is not plan:
            stored, supply = storage.stored, plan.supply(storage.manifest)
            start, end = supply.slices.span(stored.manifest)
            sparse = stored.sparse(stored.placement.extents(supply.slices)) & (supply.block < 0)
            rows = supply.slices.row
            lots = stored.lot_at(stored.placement.regions.address[rows] + start)
            spans = np.where(sparse, end - start, supply.nbytes)
            self._parcels = _Parcels(plan, supply.parcels, sparse, lots, spans)
        return self._parcels
