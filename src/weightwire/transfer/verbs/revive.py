"""Serving tensors some time after they were filled, if they still have the bytes that they had.

An engine works on its weights between loading and serving them, and may put them to sleep.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from weightwire.errors import Unauthorized, Unavailable
from weightwire.layout.catalog import needs_of
from weightwire.layout.manifest import Manifest
from weightwire.layout.survey import catalog_of
from weightwire.memory.digests import Digests
from weightwire.memory.window import digest_blocks
from weightwire.protocol.coordinator_pb2 import Record
from weightwire.transfer.contents.given import inspect
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.results import Report
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.verbs.publish import first_offer

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Proof:
    """The digests of some shards of a version. It keeps no tensor alive."""

    record: Record
    catalog: Manifest
    manifest: Manifest
    kind: str
    digests: Digests


class Revived(NamedTuple):
    holding: Holding | None
    changed: list[str]


def proof_of(holding: Holding) -> Proof | None:
    """Of a pull that serves, before its release."""
    return None if holding._offer is None else _proof_of(holding._offer)


def prove(node: Node, record: Record, tensors: Mapping[str, Any]) -> Proof:
    """Start a chain of digests, as `publish` does, but announce nothing."""
    memory = inspect(tensors, writable=False).memory
    memory.wait_for_devices()
    digests = digest_blocks(memory, memory.placement.digest_kind, node.pool)
    catalog = catalog_of(memory.manifest, alone=True)
    return _proof_of(first_offer(record, catalog, memory, digests, None))


def revive(node: Node, proof: Proof, tensors: Mapping[str, Any], *, in_part: bool) -> Revived:
    """Serve all of these if none has changed, or `in_part` those that have not.

    It does not wait for the coordinator: heartbeats make the announcement if this one fails.
    """
    memory = inspect(tensors, writable=False).memory
    memory.wait_for_devices()
    digests = digest_blocks(memory, proof.kind, node.pool)
    then, now = _marks(proof.manifest, proof.digests), _marks(memory.manifest, digests)
    if changed := [name for name, marks in now.items() if marks != then.get(name)]:
        if not in_part or len(changed) == len(now):
            return Revived(None, changed)
        rest = {name: tensors[name] for name in now if now[name] == then.get(name)}
        return Revived(revive(node, proof, rest, in_part=False).holding, changed)
    if (kind := memory.placement.digest_kind) != proof.kind:
        digests = digest_blocks(memory, kind, node.pool)
    whole = needs_of(memory.manifest, proof.catalog, False, True).whole
    offer = Offer(proof.record, proof.catalog, memory, digests, whole=whole)
    try:
        node.list_pulled(offer, now=True)
    except (Unavailable, Unauthorized) as error:  # It has no address to be dialled at.
        log.warning("%s. Not serving these weights.", error)
        return Revived(None, [])
    token = node.following.hold(offer.record, offer)
    report = Report(memory.manifest.nbytes, 0, 0, {})
    return Revived(Holding(node, offer.record, offer, dict(tensors).copy, report, token=token), [])


def _proof_of(offer: Offer) -> Proof:
    assert offer.catalog is not None
    memory = offer.memory
    kind = memory.placement.digest_kind
    return Proof(offer.record, offer.catalog, memory.manifest, kind, offer.digests)


def _marks(manifest: Manifest, digests: Digests) -> dict[str, list[object]]:
    """For each name, the box, dtype and digests of each of its shards."""
    marks, blocks = defaultdict(list), manifest.blocks
    starts, counts = blocks.first[manifest.tie].tolist(), blocks.count[manifest.tie].tolist()
    for row, (name, start, count) in enumerate(zip(manifest.names, starts, counts, strict=True)):
        mark: object = manifest.box(row), manifest.dtype[row], digests[start:][:count].tobytes()
        marks[name].append(mark)
    return dict(marks)
