"""What every pull does, whether it fills tensors or a folder: relaying, and announcing."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from weightwire.errors import Conflict, InvalidInput, Unavailable
from weightwire.fabric.bypass import COMPLETE
from weightwire.layout.manifest import Manifest
from weightwire.protocol.coordinator_pb2 import Record
from weightwire.transfer.node import Node
from weightwire.transfer.reading.fill import Fill
from weightwire.transfer.reading.sources import Sources
from weightwire.transfer.serving.offer import Offer

log = logging.getLogger(__name__)


def _always() -> AbstractContextManager[bool]:
    return nullcontext(True)


class Options(NamedTuple):
    cast: bool
    staged: bool
    serve: bool
    timeout: float
    may_read_into: Callable[[], AbstractContextManager[bool]] = _always
    """Held while a staged pull copies the base from `into`, which a sleeping engine unmaps."""


class PullJob:
    def __init__(self, node: Node, sources: Sources, options: Options) -> None:
        self._node, self._sources, self._clock = node, sources, sources.clock
        self._options = options
        self._offer: Offer | None = None

    def _will_serve(self) -> bool:
        """Listen now, so that a port in use is an error before the transfer and not after it."""
        try:
            if self._options.serve:
                self._node.listen()
        except (Unavailable, InvalidInput) as error:
            if self._sources.roster.reached:
                raise
            log.warning("%s. Not serving this checkpoint.", error)
            return False
        return self._options.serve

    def _admit_followers(self, fill: Fill, catalog: Manifest) -> None:
        record, relay = Record(), self._sources.relay
        record.CopyFrom(self._sources.record)
        record.nbytes = catalog.nbytes
        self._offer = Offer(record, catalog, fill.memory, fill.digests, relay.id, relay)
        self._offer.transports = tuple(self._sources.roster.me.transports)
        self._offer.patches = fill.patcher.kept if fill.patcher else None
        fill.keeps_digests = True
        relay.watch(fill.digested)
        self._node.admit_followers(self._offer)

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
        if fill.patcher and fill.patcher.kept and fill.patcher.kept.is_empty:
            offer.take_patches()
        if roster.reached and offer.admitting:
            roster.leave(announced=True)
        self._node.list_pulled(offer, now=roster.reached)
        return offer
