"""What only a reader can see of a version of several ranks: whether the parts add up and agree."""

from collections.abc import Mapping

import numpy as np

from weightwire.errors import LayoutMismatch, first_few
from weightwire.fabric.swarm import Swarm
from weightwire.layout.catalog import Needs
from weightwire.layout.columns import Ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.survey import shared_among, survey_of
from weightwire.memory.digests import Digests
from weightwire.memory.lanes import run_lanes
from weightwire.protocol.coordinator_pb2 import Rank, Record, Version
from weightwire.protocol.names import show_ranks
from weightwire.transfer.node import Node
from weightwire.transfer.reading.source import Source
from weightwire.transport.channel import LinkError

_MAX_ASKING = 32


def catalog_of_ranks(
    record: Record, swarm: Swarm, found: list[Source], node: Node
) -> Manifest | None:
    """`None` until the manifest of every rank is known, from now or from an earlier version."""
    at_hand = {source.manifest.digest: source.manifest for source in found}
    # A later run may hold the same bytes in another order, and so under another manifest.
    digests = {share.content: [share.manifest] for share in record.shares}
    for member in swarm.members.values():
        digests.get(member.rank.content, []).append(member.manifest)
    ranks: dict[str, tuple[int, Manifest]] = {}
    for number, share in enumerate(record.shares):
        if share.content not in ranks:
            known = (
                at_hand.get(each) or node.known_manifest(each) for each in digests[share.content]
            )
            if (manifest := next((each for each in known if each is not None), None)) is None:
                return None
            ranks[share.content] = number, manifest
    return survey_of(tuple(ranks.values()))


def has_unheard_rival(record: Record, ranks: Mapping[Source, Rank]) -> bool:
    """Whether a rank that is not open has the very shards of one that is, with other bytes.

    They are then known to disagree, and only both together can show on which tensors.
    """
    heard = {rank.content for rank in ranks.values()}
    manifests = {source.manifest.digest for source in ranks}
    return any(s.manifest in manifests and s.content not in heard for s in record.shares)


def require_agreement(needs: Needs, ranks: Mapping[Source, Rank]) -> dict[Source, LinkError]:
    """Compare the digests of wanted tensors that several ranks hold. Returns those that failed.

    Shards that were passed as whole tensors look just like replicas, apart from their bytes.
    """
    unlike = {rank.content: source for source, rank in ranks.items()}
    sources = sorted(unlike.values(), key=lambda source: ranks[source].number)
    if len(sources) < 2:
        return {}
    manifests = sorted((source.manifest for source in sources), key=lambda held: held.digest)
    plan = shared_among(needs.catalog, tuple(manifests))
    if not (wanted := np.isin(plan.row, needs.box_tensors)).any():
        return {}
    answers: dict[Source, list[tuple[Ints, Digests]]] = {source: [] for source in sources}
    failures = {}

    def ask(source: Source) -> None:
        parcels = plan.supply(source.manifest).parcels
        try:
            for piece in plan.pieces(
                source.manifest, parcels[wanted[parcels]], source.max_piece_bytes
            ):
                digests = source.digests(piece.held, sources[0].digest_kind)
                answers[source].append((piece.parcels, digests))
        except LinkError as error:
            failures[source] = error

    run_lanes(sources, ask, _MAX_ASKING)
    said, by = np.zeros(len(plan), dtype=np.uint64), np.full(len(plan), -1)
    for source in sources:
        for parcels, digests in answers[source]:
            if len(odd := parcels[(by[parcels] >= 0) & (said[parcels] != digests)]):
                names = [repr(needs.catalog.names[row]) for row in np.unique(plan.row[odd])]
                raise LayoutMismatch(
                    f"Ranks {by[odd[0]]} and {ranks[source].number} hold the same part of "
                    f"{first_few(names)} with different bytes: publish a sharded tensor as a "
                    "DTensor or a Shard, and one that differs by rank from one rank only"
                )
            said[parcels], by[parcels] = digests, ranks[source].number
    return failures


def ranks_gone(record: Record, swarm: Swarm) -> list[str]:
    """For an error: the ranks whose shards no listed rank has."""
    listed = {member.rank.content for member in swarm.members.values()}
    gone = [number for number, share in enumerate(record.shares) if share.content not in listed]
    if not gone:
        return []
    return [f"{show_ranks(gone)} of {len(record.shares)} released it or died"]


def ranks_awaited(version: Version) -> str:
    world_size, run = version.holders[0].rank.world_size, version.record.run
    return f"run {run!r} lacks {show_ranks(version.missing_ranks)} of {world_size}"
