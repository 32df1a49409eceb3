"""Destinations whose tensors share memory, which is right only if the version's bytes agree."""

import numpy as np

from weightwire.errors import LayoutMismatch, first_few
from weightwire.layout.catalog import Needs, catalog_rows, needs_of
from weightwire.layout.columns import Ints, ints
from weightwire.layout.ledger import Ledger
from weightwire.layout.manifest import Manifest
from weightwire.memory.arena import allocate_for, allocate_replica
from weightwire.memory.base import Memory
from weightwire.memory.digests import XXH3, Digests
from weightwire.memory.window import digest_blocks
from weightwire.transfer.node import Node
from weightwire.transfer.reading.fill import Fill
from weightwire.transfer.reading.lanes import read_missing
from weightwire.transfer.reading.sources import Sources
from weightwire.transport.channel import LinkError


def require_equal(node: Node, sources: Sources, needs: Needs, rows: Ints) -> None:
    """Two names are one tensor here and two in the version."""
    ledger = Ledger(needs_of(needs.wanted.untied(rows), needs.catalog, False, True))
    if (equal := _compare_by_digests(sources, ledger)) is None:
        pair = _fetch_apart(node, sources, ledger)
        equal = _halves_match(digest_blocks(pair, XXH3, node.pool))
    if not equal:
        raise _disagreement(needs.wanted, rows)


def rehearse(node: Node, sources: Sources, fill: Fill, rows: Ints) -> Memory:
    """Fetch overlapping rows apart, to be copied in once they are known to survive that."""
    manifest, catalog = fill.memory.manifest, fill.needs.catalog
    # A tied group may go by a name that the version lacks, so each takes one that it has.
    known = np.flatnonzero(catalog_rows(manifest, catalog) >= 0)
    stand_in = np.empty(len(manifest), dtype=np.int64)
    stand_in[manifest.tie[known]] = known
    apart = needs_of(manifest.untied(stand_in[rows]), catalog, False, True)
    fetched = _fetch_apart(node, sources, Ledger(apart))
    require_survival(node, fill.memory, fetched, np.arange(len(rows), dtype=np.int64))
    fill.ledger.skip(manifest.blocks.of(rows))
    return fetched


def require_survival(node: Node, memory: Memory, values: Memory, places: Ints) -> None:
    """Write the tangled rows' values, from `places`, to scratch memory that overlaps alike."""
    rows = memory.placement.tangled_rows
    replica = allocate_replica(memory, rows, on_disk=_too_large(node, memory.manifest.untied(rows)))
    for row, place in enumerate(places.tolist()):
        replica.copy_row(row, values, place)
    before = digest_blocks(values, XXH3, node.pool, values.manifest.blocks.of(places))
    if (spoiled := digest_blocks(replica, XXH3, node.pool) != before).any():
        first = rows[np.unique(replica.manifest.blocks.row[spoiled])]
        raise _disagreement(memory.manifest, ints(list(dict.fromkeys([*first, *rows]))))


def _compare_by_digests(sources: Sources, ledger: Ledger) -> bool | None:
    """`None` where only the bytes can tell: equal ones have other digests when cut differently."""
    while True:
        sources.cover(ledger)
        plan, needs = ledger.plan, ledger.needs
        if not plan.is_all_blocks:
            return None
        said = np.zeros(len(needs.wanted.blocks), dtype=np.uint64)
        unasked, usable = np.ones(len(plan), dtype=bool), sources.usable()
        for source in usable:
            held, supply = source.manifest, plan.supply(source.manifest)
            if len(supply.parcels) == len(plan) and len(set(supply.slices.row.tolist())) == 1:
                return True  # It has the same tie, and has been accepted with it.
            parcels = supply.parcels[unasked[supply.parcels]]
            try:
                for piece in plan.pieces(held, parcels, source.max_piece_bytes):
                    if piece.dtype is not None:  # Different bytes may be cast to the same.
                        return None
                    digests = source.digests(piece.held, usable[0].digest_kind)
                    said[plan.first_block[piece.parcels]] = digests
            except LinkError as error:
                sources.drop(source, error)
            else:
                unasked[parcels] = False
        if not unasked.any():
            return _halves_match(said)


def _halves_match(digests: Digests) -> bool:
    first, second = np.split(digests, 2)
    return np.array_equal(first, second)


def _fetch_apart(node: Node, sources: Sources, ledger: Ledger) -> Memory:
    wanted = ledger.needs.wanted
    fill = Fill(allocate_for(wanted, on_disk=_too_large(node, wanted)), node.pool)
    fill.want(ledger)
    read_missing(fill, sources, is_main=False)
    fill.copy_ties()
    return fill.memory


def _too_large(node: Node, scratch: Manifest) -> bool:
    return 2 * scratch.nbytes > node.settings.buffer_bytes


def _disagreement(wanted: Manifest, rows: Ints) -> LayoutMismatch:
    names = first_few([repr(wanted.names[row]) for row in rows])
    return LayoutMismatch(
        f"The destination's {names} share memory, but the version gives them different bytes: "
        "give each its own memory, for example by untying them"
    )
