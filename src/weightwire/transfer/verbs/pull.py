"""Pulling: from a name and a destination to a holding. `load` only adds storage as a source.

Everything that can be refused is refused before the first write: the layout, destinations that
overlap and disagree, and sources that leave a gap.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NoReturn

from weightwire.errors import InvalidInput
from weightwire.layout.catalog import needs_of
from weightwire.layout.columns import ints
from weightwire.layout.ledger import Ledger
from weightwire.memory.arena import allocate_for, as_tensors
from weightwire.memory.base import Memory
from weightwire.memory.digests import XXH3
from weightwire.memory.window import digest_blocks
from weightwire.protocol.coordinator_pb2 import Name, Record
from weightwire.protocol.names import show
from weightwire.storage.reading.origin import Origin
from weightwire.telemetry import Operation
from weightwire.transfer.contents import aliasing, claims
from weightwire.transfer.contents.folder import Folder, paths_in
from weightwire.transfer.contents.given import Given, inspect
from weightwire.transfer.contents.staged import Staged
from weightwire.transfer.deltas.history import LastPull
from weightwire.transfer.deltas.patcher import Patcher
from weightwire.transfer.deltas.relayed import RelayedPatches
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.origins.outside import Outside
from weightwire.transfer.reading.fill import Fill
from weightwire.transfer.reading.lanes import read_missing
from weightwire.transfer.reading.sources import Sources
from weightwire.transfer.results import facts_of, failing_loudly
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.verbs.pull_folder import FolderPull
from weightwire.transfer.verbs.pull_job import Options, PullJob


def pull(
    node: Node,
    name: Name,
    origin: Origin | Outside | None,
    into: object,
    options: Options,
    clock: Operation,
) -> Holding:
    into = Folder.at(into, name) if isinstance(into, os.PathLike) else into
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
            if folder is None:
                fill, offer = _TensorPull(node, sources, options, staged).run(target)
            else:
                fill, offer = FolderPull(node, sources, options).run(folder)
        on_failure.pop_all()

        clock.switch("publication")
        record = (offer or sources).record
        node.remember_stamp(record)
        token = node.following.hold(record, offer)
        node.following.finish(record)
    if sources.roster.reached:
        node.following.tell(name.model)

    report = sources.account.report(fill.memory.manifest.nbytes, clock.stop())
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


def _offer_of(record: Record, memory: Memory, offers: list[Offer]) -> Offer | None:
    """One that has these very bytes in these very places.

    The model counts too: all the folders of a Hub commit have one content id.
    """
    wanted = record.name.model, record.content, memory.placement.key
    for offer in offers:
        if (offer.record.name.model, offer.record.content, offer.memory.placement.key) == wanted:
            return offer
    return None


class _TensorPull(PullJob):
    def __init__(
        self, node: Node, sources: Sources, options: Options, staged: Staged | None
    ) -> None:
        super().__init__(node, sources, options)
        self._staged = staged
        self._already_held: Offer | None = None
        self._last: LastPull | None = None

    def run(self, given: Given | None) -> tuple[Fill, Offer | None]:
        node, sources = self._node, self._sources
        serve = self._will_serve()
        self._clock.switch("planning")
        with node.relaying(sources.relay) if serve else nullcontext():
            fill = self._plan(given, serve)
            with claims.filling(fill.memory):
                self._write(fill)
                sources.close()
                if self._staged is not None:
                    self._staged.require_fit()
                offer = self._announce(fill) if serve else None
                self._remember(fill)
                return fill, offer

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
            held = _offer_of(sources.record, memory, in_the_way)
            known = held.catalog if held else None
            catalog = sources.catalog(memory.manifest) if known is None else known
            # Again, for the wait for a catalog may have pinned a newer record.
            self._already_held = _offer_of(sources.record, memory, in_the_way)
        fill = Fill(memory, self._node.pool)
        if given is not None:
            kept = RelayedPatches(memory.manifest) if serve and sources.record.base else None
            fill.patcher = Patcher(kept)
            fill.keeps_digests = self._node.archive is not None  # For the next pull's proof.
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
            record = self._sources.record
            last = self._last = self._node.history.last_pull(record.name, memory.manifest)
            me.has_delta = last is not None and last.was_far and last.version == record.base
        if memory is not None and len(memory.placement.tangled_rows):
            me.manifest = me.id.encode()  # Such rows come first, but a relay would have them last.
        elif serve:
            me.MergeFrom(self._node.way_in(memory, to_relay=True))
        self._sources.join(XXH3 if memory is None else memory.placement.digest_kind, excluded)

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
        if fill.patcher is not None and not fill.ledger.is_done:
            self._find_base(fill, fill.patcher)
        sources.relay.accepted.set()

        with self._clock.during("publication"):
            claims.release_offers_over(memory, self._options.timeout)
        sources.began_writing = True
        with failing_loudly(lambda: fill.dirty and self._staged is None):
            read_missing(fill, sources, is_main=True)
            sources.resorts.outsiders.confirm()
            self._clock.switch("apply")
            if rehearsed is not None:
                fill.mark_dirty()
                for place, row in enumerate(tangled.tolist()):
                    memory.copy_row(row, rehearsed, place)
            fill.copy_ties()
            self._require_unspoiled()

    def _find_base(self, fill: Fill, patcher: Patcher) -> None:
        """Only if some source has a delta that pays."""
        ways = (source.patching for source in self._sources.usable())
        ways_in = [way for way in ways if way is not None and way.has_patches and way.densest]
        last, plan = self._last, fill.ledger.plan
        if ways_in and self._staged is not None:
            with self._clock.during("staging"), self._options.may_read_into() as may:
                self._staged.seed(last.content if last else "", may_read=may)
        if last and last.digests is not None and any(way.knows_misses for way in ways_in):
            held = (source.manifest for source in self._sources.usable())
            if not all(plan.supply(manifest).is_verbatim for manifest in held):
                with self._clock.during("digests"):
                    intact = digest_blocks(fill.memory, last.kind, self._node.pool) == last.digests
                patcher.note_proof(plan, last.content, intact)

    def _remember(self, fill: Fill) -> None:
        record, memory, digests = self._sources.record, fill.memory, None
        if fill.patcher is None:
            return
        if fill.keeps_digests:
            with self._clock.during("digests"):
                fill.digest_the_rest()
            digests = fill.digests
        was_far = fill.patcher.was_far or bool(self._last and self._last.was_far and not fill.dirty)
        kind, version = memory.placement.digest_kind, record.name.version
        last = LastPull(version, record.content, was_far, memory.manifest, kind, digests)
        self._node.history.note_pull(record.name, last)
        if self._staged is not None:
            self._staged.note_full(record.content)
