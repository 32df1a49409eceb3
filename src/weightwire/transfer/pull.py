"""Pulling: from a name and a destination to a holding. `load` only adds storage as a source.

Everything that can be refused is refused before the first write: the layout, destinations that
overlap and disagree, and sources that leave a gap.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from weightwire.errors import (
    Conflict,
    InvalidInput,
    LayoutMismatch,
    TransferFailed,
    Unauthorized,
    Unavailable,
    WeightwireError,
    first_few,
)
from weightwire.fabric.bypass import COMPLETE
from weightwire.layout.catalog import Needs, catalog_rows, needs_of
from weightwire.layout.columns import Ints, ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import Plan, plan_for
from weightwire.memory.arena import allocate_for, allocate_replica, as_tensors
from weightwire.memory.base import Memory
from weightwire.memory.digests import XXH3
from weightwire.memory.window import digest_blocks
from weightwire.protocol.coordinator_pb2 import Name, Record
from weightwire.protocol.names import show
from weightwire.storage.base import Origin
from weightwire.telemetry import Stopwatch
from weightwire.transfer import claims
from weightwire.transfer.fill import Fill
from weightwire.transfer.given import Given, inspect
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.offer import Offer
from weightwire.transfer.results import Report, SourceReport
from weightwire.transfer.source import Source
from weightwire.transfer.sources import Sources
from weightwire.transfer.wire import Wire
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)


def pull(
    node: Node,
    name: Name,
    origin: Origin | None,
    into: object,
    *,
    serve: bool,
    timeout: float,
    clock: Stopwatch,
) -> Holding:
    clock.switch("planning")
    given = None if into is None else inspect(into, writable=True)
    clock.switch("discovery")
    with Sources(node, name, origin, timeout, clock) as sources:
        serve = serve and _can_serve(node, sources)
        clock.switch("planning")
        job = _Pull(node, sources, timeout, clock)
        with node.relaying(sources.relay) if serve else nullcontext():
            fill = job.plan(given, serve)
            with claims.filling(fill.memory):
                job.write(fill)
                sources.close()
                offer = job.announce(fill) if serve else None

    node.remember_stamp((offer or sources).record)
    stages = clock.read()
    report = Report(
        nbytes=fill.memory.manifest.nbytes,
        wire_bytes=job.received.total(),
        seconds=sum(stages.values()),
        stages=stages,
        sources=tuple(
            SourceReport(address, transport, nbytes, holder)
            for (address, transport, holder), nbytes in job.received.items()
        ),
        fallbacks=tuple(sources.fallbacks),
    )
    log.info("Pulled %s: %s", show(name), report)
    tensors: Callable[[], Mapping[str, Any]]
    tensors = partial(as_tensors, fill.memory) if given is None else given.named.copy
    return Holding(node, name, offer, tensors, report)


def _can_serve(node: Node, sources: Sources) -> bool:
    """Listen now, so that a port in use is an error before the transfer and not after it."""
    try:
        node.listen()
    except (Unavailable, InvalidInput) as error:
        if sources.roster.reached:
            raise
        log.warning("%s. Not serving this checkpoint.", error)
        return False
    return True


class _Pull:
    def __init__(self, node: Node, sources: Sources, timeout: float, clock: Stopwatch) -> None:
        self.received: Counter[tuple[str, str, str]] = Counter()
        self._node, self._sources, self._timeout, self._clock = node, sources, timeout, clock
        self._already_held: Offer | None = None
        self._offer: Offer | None = None

    def plan(self, given: Given | None, serve: bool) -> Fill:
        sources = self._sources
        in_the_way = [] if given is None else claims.offers_over(given.memory)
        self._join(given and given.memory, serve, {offer.id for offer in in_the_way})
        if given is None:
            catalog = sources.catalog(None)
            memory = allocate_for(catalog)
            sources.roster.note_size(catalog.nbytes)
        else:
            memory = given.memory
            for offer in in_the_way:
                if (
                    offer.record.content == sources.record.content
                    and offer.memory.placement.key == memory.placement.key
                ):
                    self._already_held = offer
            held = self._already_held
            catalog = held.catalog if held else sources.catalog(memory.manifest)
        fill = Fill(memory, self._node.pool)
        if serve:  # Before the slow part of planning, so that all who follow plan at the same time.
            self._admit_followers(fill, catalog)
        fill.want(needs_of(memory.manifest, catalog, given is not None and given.is_module))
        return fill

    def _join(self, memory: Memory | None, serve: bool, excluded: set[str]) -> None:
        me = self._sources.roster.me
        me.nbytes = self._sources.record.nbytes if memory is None else memory.manifest.nbytes
        if memory is not None:
            me.manifest = memory.manifest.digest
            self._node.remember_manifest(memory.manifest)  # A relay's is the same.
        if memory is not None and len(memory.placement.tangled_rows):
            me.manifest = me.id.encode()  # Such rows come first, but a relay would have them last.
        elif serve:
            me.MergeFrom(self._node.way_in(memory))
        self._sources.join(XXH3 if memory is None else memory.placement.digest_kind, excluded)

    def _admit_followers(self, fill: Fill, catalog: Manifest) -> None:
        record, relay = Record(), self._sources.relay
        record.CopyFrom(self._sources.record)
        record.nbytes = catalog.nbytes
        self._offer = Offer(record, catalog, fill.memory, fill.digests, relay.id, relay)
        self._offer.transports = tuple(self._sources.roster.me.transports)
        fill.digests_as_it_goes = True
        relay.watch(fill.digested)
        self._node.admit_followers(self._offer)

    def write(self, fill: Fill) -> None:
        memory, sources = fill.memory, self._sources
        memory.wait_for_devices()
        if self._already_held is not None:
            with self._clock.during("digests"):
                fill.keep_unchanged(self._already_held.digests)
        else:
            for pair in fill.needs.contested:
                self._require_equal(fill.needs, ints(pair))
        tangled = memory.placement.tangled_rows
        is_due = len(tangled) and len(fill.missing()[0])
        rehearsed = self._rehearse(fill, tangled) if is_due else None
        sources.cover(fill)
        sources.relay.accepted.set()

        with self._clock.during("publication"):
            claims.release_offers_over(memory, self._timeout)
        sources.began_writing = True
        try:
            self._fetch(fill, is_main=True)
            self._clock.switch("apply")
            if rehearsed is not None:
                fill.mark_dirty()
                for place, row in enumerate(tangled.tolist()):
                    memory.copy_row(row, rehearsed, place)
            fill.copy_ties()
            if self._offer is not None and self._offer.spoiled:  # One of our readers noticed.
                raise Conflict(f"{self._offer.spoiled}, so something else writes to it")
        except (
            WeightwireError,
            OSError,
            MemoryError,
            RuntimeError,
        ) as error:  # CUDA raises the last.
            cause = None if isinstance(error, WeightwireError) else error
            state = (
                "is partly written: pull again before using it" if fill.dirty else "is unchanged"
            )
            raise TransferFailed(f"{error}. The destination {state}", fill.dirty) from cause

    def announce(self, fill: Fill) -> Offer:
        offer, roster = self._offer, self._sources.roster
        assert offer is not None
        self._clock.switch("digests")
        fill.digest_the_rest()
        self._sources.relay.advance(fill.memory.manifest.nbytes, COMPLETE)
        self._clock.switch("publication")
        offer.whole = fill.needs.whole
        self._node.admit_readers(offer)
        _, presence = self._node.listen()
        presence.keep_listed(offer)
        try:
            if roster.reached and offer.admitting:
                roster.leave(announced=True)
                presence.announce_or_give_up(offer)
        except (Unavailable, Unauthorized) as error:  # The weights are right all the same.
            log.warning("%s. Announcing %s later.", error, show(offer.record.name))
        return offer

    def _fetch(self, fill: Fill, *, is_main: bool) -> None:
        wire = Wire(fill, self._sources, is_main=is_main)
        with self._clock.during("wire"):
            wire.run()
        self.received += wire.received

    def _require_equal(self, needs: Needs, rows: Ints) -> None:
        """Two names are one tensor here and two in the version. Compare them by their digests."""
        each = [needs_of(needs.wanted.untied(rows[[i]]), needs.catalog, False) for i in (0, 1)]

        def has_both(held: Manifest | None) -> bool:
            return held is None or all(plan_for(one, held).covered.all() for one in each)

        def ask(sources: list[Source]) -> bool | None:
            for source in (source for source in sources if has_both(source.manifest)):
                a, b = (plan_for(one, source.manifest) for one in each)
                if a.tiles or b.tiles:
                    return False
                if np.array_equal(a.twin, b.twin):
                    return True  # It has the same tie, and has been accepted with it.
                try:
                    if _digests(source, a) != _digests(source, b):
                        raise _disagreement(needs, rows)
                    return True
                except LinkError as error:
                    self._sources.drop(source, error)
            return None

        if not self._sources.until(ask, has_both):
            # Equal bytes have other digests when they are cut differently, so only they can tell.
            pair = self._fetch_apart(needs, rows)
            first, second = np.split(digest_blocks(pair, XXH3, self._node.pool), 2)
            if (first != second).any():
                raise _disagreement(needs, rows)

    def _fetch_apart(self, needs: Needs, rows: Ints) -> Memory:
        apart = needs.wanted.untied(rows)
        fetched = allocate_for(apart, on_disk=self._too_large(apart))
        fill = Fill(fetched, self._node.pool)
        fill.want(needs_of(apart, needs.catalog, False))
        self._fetch(fill, is_main=False)
        fill.copy_ties()
        return fetched

    def _too_large(self, scratch: Manifest) -> bool:
        return 2 * scratch.nbytes > self._node.settings.buffer_bytes

    def _rehearse(self, fill: Fill, rows: Ints) -> Memory:
        """Fetch overlapping rows apart, and see whether their bytes survive overlapping."""
        manifest, pool = fill.memory.manifest, self._node.pool
        # A tied group may go by a name that the version lacks, so each takes one that it has.
        known = np.flatnonzero(catalog_rows(manifest, fill.needs.catalog) >= 0)
        stand_in = np.empty(len(manifest), dtype=np.int64)
        stand_in[manifest.tie[known]] = known
        fetched = self._fetch_apart(fill.needs, stand_in[rows])

        replica = allocate_replica(fill.memory, rows, on_disk=self._too_large(fetched.manifest))
        for place in range(len(rows)):
            replica.copy_row(place, fetched, place)
        spoiled = digest_blocks(replica, XXH3, pool) != digest_blocks(fetched, XXH3, pool)
        if spoiled.any():
            first = rows[np.unique(fetched.manifest.blocks.row[spoiled])]
            raise _disagreement(fill.needs, ints(list(dict.fromkeys([*first, *rows]))))
        fill.leave_out(rows)
        return fetched


def _digests(source: Source, plan: Plan) -> bytes:
    pieces = plan.pieces(np.arange(len(plan.covered)), source.max_piece_bytes)
    return b"".join(source.digests(piece.held).tobytes() for piece in pieces)


def _disagreement(needs: Needs, rows: Ints) -> LayoutMismatch:
    names = first_few([repr(needs.wanted.names[row]) for row in rows])
    return LayoutMismatch(
        f"The destination's {names} share memory, but the version gives them different bytes: "
        "give each its own memory, for example by untying them"
    )
