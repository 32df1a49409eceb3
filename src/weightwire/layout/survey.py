"""From the manifests of a version's publishers to its catalog, refusing any that do not add up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, count

import numpy as np

from weightwire.errors import InvalidInput, LayoutMismatch, first_few
from weightwire.layout.catalog import needs_of
from weightwire.layout.columns import Ints, distinct, with_width
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import Plan, overlaps_of, plan_for, tile_by
from weightwire.layout.tiling import Boxes


@lru_cache(maxsize=4)
def survey_of(ranks: tuple[tuple[int, Manifest], ...]) -> Manifest:
    """The catalog, from each rank with its manifest. Of ranks that are alike, one is enough."""
    manifests = tuple(held for _, held in ranks)
    catalog = _merge(manifests, [f"on rank {rank}" for rank, _ in ranks])
    tiles, depth = _tiles_of(catalog, manifests)
    if not depth.all():
        raise LayoutMismatch(
            f"No rank holds {_show(catalog, tiles.take(depth == 0))}: have every rank publish all "
            "its shards, with their true offsets and global shapes"
        )
    return catalog


@lru_cache(maxsize=4)
def shared_among(catalog: Manifest, manifests: tuple[Manifest, ...]) -> Plan:
    """The parts that several of these ranks hold, and on whose bytes they must agree."""
    tiles, depth = _tiles_of(catalog, manifests)
    shared = tiles.take(depth > 1)
    needs = needs_of(catalog, catalog, False, False)
    return plan_for(needs, manifests if len(shared.row) else (), shared)


@lru_cache(maxsize=4)
def catalog_of(held: Manifest, *, alone: bool) -> Manifest:
    """The tensors that one publisher has shards of. If it is `alone`, it must have all of each."""
    if len(held.row_of) == len(held) and np.array_equal(held.shape, held.global_shape):
        return held
    try:
        catalog = _merge([held], ["here"])
    except LayoutMismatch as error:
        raise InvalidInput(str(error)) from None
    tiles, depth = _tiles_of(catalog, (held,))
    if (depth > 1).any():
        raise InvalidInput(
            f"Several shards have {_show(catalog, tiles.take(depth > 1))}: pass shards with no "
            "overlap"
        )
    if alone and not depth.all():
        raise InvalidInput(
            f"No shard has {_show(catalog, tiles.take(depth == 0))}: pass shards with no gap, or "
            "`rank`, `world_size` and `run` if other processes publish the rest"
        )
    return catalog


@lru_cache(maxsize=2)
def _tiles_of(catalog: Manifest, manifests: tuple[Manifest, ...]) -> tuple[Boxes, Ints]:
    """The catalog in tiles, and how many shards have each."""
    needs = needs_of(catalog, catalog, False, False)
    tiling = tile_by(needs.boxes, [overlaps_of(needs, held) for held in manifests])
    return tiling.tiles, tiling.depth


def _merge(manifests: Sequence[Manifest], places: Sequence[str]) -> Manifest:
    every_name = list(chain.from_iterable(held.names for held in manifests))
    first_of: dict[str, int] = {}
    first = np.fromiter(map(first_of.setdefault, every_name, count()), np.int64, len(every_name))
    width, starts = max(held.width for held in manifests), np.cumsum([0, *map(len, manifests)])
    shape = np.concatenate([with_width(held.global_shape, width, 1) for held in manifests])
    dtype = np.concatenate([held.dtype for held in manifests])
    ndim = np.concatenate([held.ndim for held in manifests])

    def describe(row: int) -> str:
        at = int(starts.searchsorted(row, side="right")) - 1
        return f"{manifests[at].show(int(row - starts[at]))} {places[at]}"

    odd = (dtype != dtype[first]) | (ndim != ndim[first]) | (shape != shape[first]).any(axis=1)
    if odd.any():
        firsts, where = np.unique(first[odd], return_index=True)
        stories = [
            f"{every_name[one]!r} is {describe(one)} and {describe(other)}"
            for one, other in zip(firsts[:3], np.flatnonzero(odd)[where[:3]], strict=True)
        ]
        raise LayoutMismatch(
            f"The shards disagree on a shape or dtype: {first_few(stories, len(firsts))}; publish "
            "each with the whole tensor's shape, as a DTensor or a Shard"
        )

    # Ranks that hold different tensors take turns, so that reading in order keeps them all busy.
    rows = distinct(first)
    before = [(np.cumsum(m.own_bytes) - m.own_bytes) / max(m.nbytes, 1) for m in manifests]
    rows = rows[np.argsort(np.concatenate(before)[rows], kind="stable")]
    number = np.zeros_like(first)
    number[rows] = np.arange(len(rows))
    names = tuple(map(every_name.__getitem__, rows.tolist()))
    shape, untied = shape[rows], np.arange(len(rows), dtype=np.int64)
    catalog = Manifest(names, dtype[rows], ndim[rows], untied, shape, np.zeros_like(shape), shape)
    return replace(catalog, tie=_ties(catalog, manifests, number[first]))


def _ties(catalog: Manifest, manifests: Sequence[Manifest], tensor: Ints) -> Ints:
    """Names are tied where all their shards are the same memory, on every rank."""
    starts = np.cumsum([0, *map(len, manifests)])
    memory = np.concatenate([m.tie + start for m, start in zip(manifests, starts, strict=False)])
    filled = np.concatenate([held.shape.all(axis=1) for held in manifests])
    suspects = np.isin(tensor, tensor[np.bincount(memory)[memory] > 1]) & filled
    shards = defaultdict(list)
    for name, shard in np.column_stack((tensor, memory))[suspects].tolist():
        shards[name].append(shard)
    tie, leaders = catalog.tie.copy(), dict[frozenset[int], int]()
    for name in sorted(shards):
        tie[name] = leaders.setdefault(frozenset(shards[name]), name)
    return tie


def _show(catalog: Manifest, boxes: Boxes) -> str:
    rows, firsts = np.unique(boxes.row, return_index=True)

    def show(row: int, box: int) -> str:
        ends = zip(boxes.low[box, : catalog.ndim[row]], boxes.high[box], strict=False)
        return f"{catalog.names[row]!r}[{', '.join(f'{a}:{b}' for a, b in ends)}]"

    return first_few(list(map(show, rows[:3], firsts[:3])), len(rows))
