"""Pulling: from a name and a destination to a holding. `load` only adds storage as a source.

Everything that can be refused is refused before the first write: the layout, destinations that
overlap and disagree, and sources that leave a gap.
"""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

from weightwire.errors import Conflict, InvalidInput, NotFound, Unauthorized, Unavailable
from weightwire.fabric.bypass import COMPLETE
from weightwire.layout.catalog import needs_of
from weightwire.layout.columns import ints
from weightwire.layout.ledger import Ledger
from weightwire.layout.manifest import Manifest
from weightwire.memory.arena import allocate_for, as_tensors
from weightwire.memory.base import Memory
from weightwire.memory.digests import XXH3
from weightwire.protocol.coordinator_pb2 import Name, Record
from weightwire.protocol.names import show
from weightwire.storage.origin import Origin
from weightwire.telemetry import Operation
from weightwire.transfer import aliasing, claims
from weightwire.transfer.fill import Fill
from weightwire.transfer.folder import Folder, paths_in
from weightwire.transfer.given import Given, inspect
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.offer import Offer
from weightwire.transfer.results import facts_of, failing_loudly
from weightwire.transfer.sources import Sources
from weightwire.transfer.staged import Staged
from weightwire.transfer.wire import fetch

log = logging.getLogger(__name__)


class Options(NamedTuple):
    cast: bool
    staged: bool
    serve: bool
    timeout: float


def pull(
    node: Node, name: Name, origin: Origin | None, into: object, options: Options, clock: Operation
) -> Holding:
    into = Folder.at(into) if isinstance(into, os.PathLike) else into
    folder = into if isinstance(into, Folder) else None
    if options.staged and into is None:
        raise InvalidInput("`staged=True` needs the `into` that apply() will fill: pass one")
    if options.staged and folder is not None:
        raise InvalidInput("A folder's files appear only once all have come: leave out `staged`")
    clock.switch("planning")
    given = target = None if into is None or folder else inspect(into, writable=True)
    with node.following.wanting(name), ExitStack() as on_failure:
        staged = None
        if given is not None and options.staged:
            clock.switch("staging")
            staged = Staged(node, name, into, given, options.timeout)
            on_failure.callback(staged.discard)
            target = given._replace(memory=staged.buffer)
        clock.switch("discovery")
        with Sources(node, name, origin, options.timeout, clock) as sources:
            job = _Pull(node, sources, options, staged)
            fill, offer = job.run(target) if folder is None else job.run_into(folder)
        on_failure.pop_all()

        clock.switch("publication")
        record = (offer or sources).record
        node.remember_stamp(record)
        token = node.following.hold(record, offer)
        node.following.finish(record)
    if sources.roster.reached:
        node.following.tell(name.model)

    report = sources.report(fill.memory.manifest.nbytes, clock.stop())
    clock.facts |= facts_of(report)
    tensors: Callable[[], Mapping[str, Any]]
    if folder is not None:
        tensors, done = partial(paths_in, folder.path, fill.memory.manifest), folder.on_release
        return Holding(
            node, record, offer, tensors, report, token=token, on_release=done, path=folder.path
        )
    tensors = partial(as_tensors, fill.memory) if given is None else given.named.copy
    if staged is not None:
        tensors = partial(_refuse_unapplied, name)
    return Holding(node, record, offer, tensors, report, token=token, staged=staged)


def _refuse_unapplied(name: Name) -> NoReturn:
    raise InvalidInput(f"The tensors do not have {show(name)}: call apply() first")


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
    def __init__(
        self, node: Node, sources: Sources, options: Options, staged: Staged | None
    ) -> None:
        self._node, self._sources, self._clock = node, sources, sources.clock
        self._options, self._staged = options, staged
        self._already_held: Offer | None = None
        self._offer: Offer | None = None

    def run(self, given: Given | None) -> tuple[Fill, Offer | None]:
        node, sources = self._node, self._sources
        serve = self._options.serve and _can_serve(node, sources)
        self._clock.switch("planning")
        with node.relaying(sources.relay) if serve else nullcontext():
            fill = self._plan(given, serve)
            with claims.filling(fill.memory):
                self._write(fill)
                sources.close()
                if self._staged is not None:
                    self._staged.require_fit()
                return fill, self._announce(fill) if serve else None

    def run_into(self, folder: Folder) -> tuple[Fill, Offer | None]:
        """The lock comes before the seat, or its holder might follow one who waits for it."""
        node, sources, inbox, timeout = (
            self._node,
            self._sources,
            folder.inbox,
            self._options.timeout,
        )
        serve = self._options.serve and _can_serve(node, sources)
        with (
            inbox.locked(node.settings.name, timeout),
            node.relaying(sources.relay) if serve else nullcontext(),
        ):
            self._clock.switch("planning")
            fill = self._plan_files(folder, serve)
            sources.cover(fill.ledger)
            sources.relay.accepted.set()
            sources.began_writing = True
            with failing_loudly(lambda: False, plainly=(Unauthorized, NotFound)):
                fetch(fill, sources, is_main=True)
                self._require_unspoiled()
            sources.close()
            self._clock.switch("publication")
            claims.release_offers_of_files(inbox.replaced, inbox.held if serve else set(), timeout)
            self._clock.switch("apply")
            inbox.install()
            inbox.warn_of_strays(fill.needs.catalog)
            folder.on_install()
            if self._offer is not None:
                self._offer.on_release = folder.on_release
            return fill, self._announce(fill) if serve else None

    def _plan_files(self, folder: Folder, serve: bool) -> Fill:
        sources, me, where = self._sources, self._sources.roster.me, show(self._sources.record.name)
        catalog = folder.catalog
        if catalog is not None:
            wanted = folder.choice.of(catalog, where)
            self._node.remember_manifest(wanted)
            me.nbytes, me.manifest = wanted.nbytes, b"" if wanted == catalog else wanted.digest
        else:
            me.nbytes = sources.record.nbytes
            me.manifest = ascii(tuple(folder.choice)).encode() if any(folder.choice) else b""
        if serve:
            me.MergeFrom(self._node.way_in(None))
        sources.join(XXH3, set())
        if catalog is None:
            wanted = folder.choice.of(catalog := sources.catalog(None), where)
            sources.roster.note_size(wanted.nbytes)
        with self._clock.during("staging"):
            folder.make_room(dict(zip(wanted.names, wanted.own_bytes.tolist(), strict=True)))
            content = sources.record.content
            memory, blocks, digests = folder.inbox.open(wanted, content, digest_all=serve)
        fill = Fill(memory, self._node.pool)
        fill.keeps_digests, fill.on_digests = True, folder.inbox.note
        fill.want(Ledger(needs_of(wanted, catalog, False, False)))
        fill.keep(blocks, digests)
        if serve:
            self._admit_followers(fill, catalog)
        return fill

    def _plan(self, given: Given | None, serve: bool) -> Fill:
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
            known = self._already_held.catalog if self._already_held else None
            catalog = sources.catalog(memory.manifest) if known is None else known
        fill = Fill(memory, self._node.pool)
        if serve:  # Before the slow part of planning, so that all who follow plan at the same time.
            self._admit_followers(fill, catalog)
        exact = given is not None and given.is_module
        fill.want(Ledger(needs_of(memory.manifest, catalog, exact, self._options.cast)))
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
        fill.keeps_digests = True
        relay.watch(fill.digested)
        self._node.admit_followers(self._offer)

    def _write(self, fill: Fill) -> None:
        node, memory, sources = self._node, fill.memory, self._sources
        memory.wait_for_devices()
        if self._already_held is not None:
            with self._clock.during("digests"):
                fill.keep_unchanged(self._already_held.digests)
        else:
            for pair in fill.needs.contested:
                aliasing.require_equal(node, sources, fill.needs, ints(pair))
        tangled = memory.placement.tangled_rows
        is_due = len(tangled) and not fill.ledger.is_done
        rehearsed = aliasing.rehearse(node, sources, fill, tangled) if is_due else None
        sources.cover(fill.ledger)
        sources.relay.accepted.set()

        with self._clock.during("publication"):
            claims.release_offers_over(memory, self._options.timeout)
        sources.began_writing = True
        with failing_loudly(lambda: fill.dirty and self._staged is None):
            fetch(fill, sources, is_main=True)
            self._clock.switch("apply")
            if rehearsed is not None:
                fill.mark_dirty()
                for place, row in enumerate(tangled.tolist()):
                    memory.copy_row(row, rehearsed, place)
            fill.copy_ties()
            self._require_unspoiled()

    def _require_unspoiled(self) -> None:
        if self._offer is not None and self._offer.spoiled:  # One of our readers noticed.
            raise Conflict(f"{self._offer.spoiled}, so something else writes to it")

    def _announce(self, fill: Fill) -> Offer:
        offer, roster = self._offer, self._sources.roster
        assert offer is not None
        self._clock.switch("digests")
        fill.digest_the_rest()
        self._sources.relay.advance(fill.memory.manifest.nbytes, COMPLETE)
        self._clock.switch("publication")
        offer.whole = fill.needs.whole
        if roster.reached and offer.admitting:
            roster.leave(announced=True)
        self._node.list_pulled(offer, now=roster.reached)
        return offer
