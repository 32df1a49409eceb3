"""Pulling: from a name and a destination to a holding. `load` only adds storage as a source.

Everything that can be refused is refused before the first write: the layout, destinations that
overlap and disagree, and sources that leave a gap.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from weightwire.errors import (
    InvalidInput,
    LayoutMismatch,
    TransferFailed,
    Unauthorized,
    Unavailable,
    WeightwireError,
    first_few,
)
from weightwire.layout.catalog import Needs, catalog_rows, needs_of
from weightwire.layout.columns import Ints, ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import plan_for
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
        fill = job.plan(given)
        with claims.filling(fill.memory):
            job.write(fill)
            sources.close()
            offer = job.offer(fill) if serve else None

    node.remember_stamp((offer or sources).record)
    stages = clock.read()
    report = Report(
        nbytes=fill.memory.manifest.nbytes,
        wire_bytes=job.received.total(),
        seconds=sum(stages.values()),
        stages=stages,
        sources=tuple(SourceReport(*source, nbytes) for source, nbytes in job.received.items()),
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
        if sources.coordinator_reached:
            raise
        log.warning("%s. Not serving this checkpoint.", error)
        return False
    return True


class _Pull:
    def __init__(self, node: Node, sources: Sources, timeout: float, clock: Stopwatch) -> None:
        self.received: Counter[tuple[str, str]] = Counter()
        self._node, self._sources, self._timeout, self._clock = node, sources, timeout, clock
        self._already_held: Offer | None = None

    def plan(self, given: Given | None) -> Fill:
        sources = self._sources
        if given is None:
            sources.digest_kind = XXH3
            catalog = sources.catalog()
            return Fill(allocate_for(catalog), needs_of(catalog, catalog, False), self._node.pool)
        memory = given.memory
        sources.digest_kind = memory.placement.digest_kind
        in_the_way = claims.offers_over(memory)
        sources.excluded = {offer.id for offer in in_the_way}
        for offer in in_the_way:
            if (
                offer.record.content == sources.record.content
                and offer.memory.placement.key == memory.placement.key
            ):
                self._already_held = offer
        catalog = self._already_held.catalog if self._already_held else sources.catalog()
        return Fill(memory, needs_of(memory.manifest, catalog, given.is_module), self._node.pool)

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
        rehearsed = self._rehearse(fill, tangled) if len(tangled) and fill.missing_bytes else None
        sources.until(fill.route)

        with self._clock.during("publication"):
            claims.release_offers_over(memory, self._timeout)
        sources.began_writing = True
        sources.note_progress()
        try:
            self._fetch(fill)
            self._clock.switch("apply")
            if rehearsed is not None:
                fill.mark_dirty()
                for place, row in enumerate(tangled.tolist()):
                    memory.copy_row(row, rehearsed, place)
            fill.copy_ties()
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

    def offer(self, fill: Fill) -> Offer:
        self._clock.switch("digests")
        record = Record()
        record.CopyFrom(self._sources.record)
        record.nbytes = fill.needs.catalog.nbytes
        offer = Offer(record, fill.needs.catalog, fill.memory, fill.digests())
        self._clock.switch("publication")
        entry = self._node.admit_readers(offer)
        _, presence = self._node.listen()
        presence.keep_listed(offer, entry)
        try:
            if self._sources.coordinator_reached:
                presence.announce_or_give_up(offer, entry)
        except (Unavailable, Unauthorized) as error:  # The weights are right all the same.
            log.warning("%s. Announcing %s later.", error, show(record.name))
        return offer

    def _fetch(self, fill: Fill) -> None:
        least_missing = fill.missing_bytes
        while fill.missing_bytes:
            source, plan = self._sources.until(fill.route)[0]
            try:
                with self._clock.during("wire"):
                    fill.run(source, plan)
            except LinkError as error:
                self._sources.failed(source, error)
            if fill.missing_bytes < least_missing:
                least_missing = fill.missing_bytes
                self._sources.note_progress()
        self.received += fill.received

    def _require_equal(self, needs: Needs, rows: Ints) -> None:
        """Two names are one tensor here and two in the version. Compare them by their digests."""
        each = [needs_of(needs.wanted.untied(rows[[i]]), needs.catalog, False) for i in (0, 1)]

        def ask(sources: list[Source]) -> bool | None:
            for source in sources:
                plans = [plan_for(one, source.manifest) for one in each]
                if all(plan.covered.all() for plan in plans):
                    pieces = (plan.pieces(plan.covered, source.max_piece_bytes) for plan in plans)
                    try:
                        a, b = ([source.digests(p.held).tobytes() for p in ps] for ps in pieces)
                    except LinkError as error:
                        self._sources.failed(source, error)
                    else:
                        if a != b and not any(len(plan.held_slices.row) for plan in plans):
                            raise _disagreement(needs, rows)
                        return a == b
            return None

        if not self._sources.until(ask):
            # Equal bytes have other digests when they are cut differently, so only they can tell.
            pair = self._fetch_apart(needs, rows)
            first, second = np.split(digest_blocks(pair, XXH3, self._node.pool), 2)
            if (first != second).any():
                raise _disagreement(needs, rows)

    def _fetch_apart(self, needs: Needs, rows: Ints) -> Memory:
        apart = needs.wanted.untied(rows)
        fetched = allocate_for(apart, on_disk=self._too_large(apart))
        fill = Fill(fetched, needs_of(apart, needs.catalog, False), self._node.pool)
        self._fetch(fill)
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


def _disagreement(needs: Needs, rows: Ints) -> LayoutMismatch:
    names = first_few([repr(needs.wanted.names[row]) for row in rows])
    return LayoutMismatch(
        f"The destination's {names} share memory, but the version gives them different bytes: "
        "give each its own memory, for example by untying them"
    )
