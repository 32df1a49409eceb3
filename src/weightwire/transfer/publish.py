"""Publishing: digest the caller's tensors where they lie, serve them, and announce them."""

import logging

from weightwire.errors import Conflict, InvalidInput
from weightwire.layout.catalog import catalog_of
from weightwire.memory.digests import KINDS, Digests
from weightwire.memory.window import digest_blocks
from weightwire.protocol.coordinator_pb2 import AnnounceReply, Name, Record
from weightwire.protocol.names import show
from weightwire.telemetry import Stopwatch
from weightwire.transfer.given import inspect
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.offer import Offer
from weightwire.transfer.results import Report

log = logging.getLogger(__name__)


def publish(node: Node, name: Name, tensors: object, metadata_json: str) -> Holding:
    clock = Stopwatch("planning")
    memory, named, _ = inspect(tensors, writable=False)
    if not named:
        raise InvalidInput(f"There are no tensors to publish as {show(name)}")
    catalog = catalog_of(memory.manifest)
    _, presence = node.listen()

    def content(kind: str, digests: Digests) -> str:
        return f"{kind}:{memory.manifest.content_digest(digests)}"

    clock.switch("digests")
    memory.wait_for_devices()
    kind = memory.placement.digest_kind
    digests = digest_blocks(memory, kind, node.pool)
    record = Record(
        name=name,
        content=content(kind, digests),
        nbytes=catalog.nbytes,
        metadata_json=metadata_json,
    )

    clock.switch("publication")
    offer = Offer(record, catalog, memory, digests)
    node.admit_readers(offer)
    listed = False
    try:
        reply = presence.announce(offer, node.settings.timeout)
        their_kind = reply.record.content.partition(":")[0]
        if reply.outcome == AnnounceReply.TAKEN and their_kind != kind and their_kind in KINDS:
            # The same bytes have another id on a host than on a device.
            record.content = content(their_kind, digest_blocks(memory, their_kind, node.pool))
            reply = presence.announce(offer, node.settings.timeout)
        if not (listed := reply.outcome == AnnounceReply.ACCEPTED):
            raise Conflict(
                f"Other bytes are already held as {show(name)}: publish under a new version, "
                "or retire this one first"
            )
    finally:
        if not listed:
            node.release([offer], 0)
    node.remember_stamp(offer.record)
    stages = clock.read()
    report = Report(memory.manifest.nbytes, 0, sum(stages.values()), stages)
    log.info("Published %s: %s", show(name), report)
    return Holding(node, name, offer, lambda: named, report)
