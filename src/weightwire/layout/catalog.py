"""A version's catalog, and whether a destination fits it. Every refusal here precedes any write."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import repeat

import numpy as np

from weightwire.errors import InvalidInput, LayoutMismatch, first_few
from weightwire.layout.boxes import Box, cover
from weightwire.layout.columns import Ints, ints, with_width
from weightwire.layout.manifest import Manifest


@dataclass(frozen=True, eq=False)
class Needs:
    """What must happen to fill a destination. All rows are rows of `wanted`."""

    wanted: Manifest
    catalog: Manifest
    reads: Ints  # The rows to read from sources.
    tensors: Ints  # For each of those, the catalog's row that leads its tied group.
    copies: list[tuple[int, int]]  # (from, to): tied in the version only, so they travel once.
    contested: list[tuple[int, int]]  # Tied in the destination only, so their bytes must agree.

    @cached_property
    def order(self) -> Ints:
        """The blocks to read. The version's own order suits its files, and all who relay it."""
        return self.wanted.blocks.of(self.reads[np.argsort(self.tensors, kind="stable")])

    @cached_property
    def whole(self) -> bool:
        """Whether the destination has each of the version's tensors in one shard."""
        wanted = self.wanted
        uncut = (wanted.shape == wanted.global_shape).all(axis=1)[self.reads]
        return len(np.unique(self.tensors[uncut])) == np.count_nonzero(self.catalog.own_bytes)


@lru_cache(maxsize=4)
def catalog_of(held: Manifest) -> Manifest:
    """The catalog of a version that one process publishes whole."""
    if len(held.row_of) == len(held) and np.array_equal(held.shape, held.global_shape):
        return held
    rows_of = defaultdict(list)
    for row, name in enumerate(held.names):
        rows_of[name].append(row)
    for name, rows in rows_of.items():
        shape, _ = held.tensor(rows[0])
        if any(held.tensor(row) != held.tensor(rows[0]) for row in rows):
            raise InvalidInput(f"The shards of {name!r} disagree on its shape or dtype")
        whole = Box((0,) * len(shape or (1,)), shape or (1,))
        boxes = [held.box(row) for row in rows]
        if cover(whole, boxes) is None or sum(box.volume for box in boxes) != whole.volume:
            raise InvalidInput(
                f"The shards of {name!r} must cover its shape {shape} with no gap and no overlap"
            )
    firsts = held.untied(ints([rows[0] for rows in rows_of.values()]))
    groups: dict[tuple[int, ...], int] = {}
    tie = [groups.setdefault(tuple(held.tie[r]), i) for i, r in enumerate(rows_of.values())]
    return replace(
        firsts, tie=ints(tie), offset=np.zeros_like(firsts.offset), shape=firsts.global_shape
    )


@lru_cache(maxsize=8)
def catalog_rows(manifest: Manifest, catalog: Manifest) -> Ints:
    """The catalog's row for each row's name, or -1."""
    if manifest.names == catalog.names:
        return np.arange(len(manifest), dtype=np.int64)
    return ints(list(map(catalog.row_of.get, manifest.names, repeat(-1))))


def misfits(manifest: Manifest, catalog: Manifest) -> Ints:
    """The rows whose tensor has another shape or dtype in the catalog."""
    theirs = catalog_rows(manifest, catalog)
    rows = np.flatnonzero(theirs >= 0)
    theirs = theirs[rows]
    shapes = with_width(catalog.global_shape, manifest.width, 1)[theirs]
    wrong: Ints = rows[
        (manifest.dtype[rows] != catalog.dtype[theirs])
        | (manifest.ndim[rows] != catalog.ndim[theirs])
        | (manifest.global_shape[rows] != shapes).any(axis=1)
    ]
    return wrong


@lru_cache(maxsize=8)
def needs_of(wanted: Manifest, catalog: Manifest, exact: bool) -> Needs:
    """Match a destination with a version. With `exact`, it must want every tensor."""
    theirs = catalog_rows(wanted, catalog)
    _refuse_mismatch(wanted, catalog, theirs, exact)

    # The first name of a tied group that the version has stands for the group.
    named = np.flatnonzero((theirs >= 0) & (wanted.own_bytes[wanted.tie] > 0))
    leaders, first, group = np.unique(wanted.tie[named], return_index=True, return_inverse=True)
    tensors = catalog.tie[theirs[named]]
    disagrees = tensors != tensors[first][group]
    contested = zip(named[first][group][disagrees].tolist(), named[disagrees].tolist(), strict=True)
    tensors = tensors[first]

    read = np.ones(len(leaders), dtype=bool)
    copies = []
    origins: dict[tuple[int, Box], int] = {}
    for place in np.flatnonzero(np.bincount(tensors)[tensors] > 1).tolist():
        row = int(leaders[place])
        if (origin := origins.setdefault((int(tensors[place]), wanted.box(row)), row)) != row:
            copies.append((origin, row))
            read[place] = False
    return Needs(wanted, catalog, leaders[read], tensors[read], copies, list(contested))


def _refuse_mismatch(wanted: Manifest, catalog: Manifest, theirs: Ints, exact: bool) -> None:
    def names(manifest: Manifest, rows: Ints) -> str:
        return first_few([repr(manifest.names[row]) for row in rows[:3]], len(rows))

    found = theirs >= 0
    if not found.any() and (len(wanted) or len(catalog)):
        ours, others = (names(m, np.arange(len(m))) or "none" for m in (wanted, catalog))
        raise LayoutMismatch(
            f"No name matches: the destination has {ours}, and the version has {others}; "
            "pass a mapping under the version's names"
        )
    problems = []
    if len(absent := np.flatnonzero(~np.isin(wanted.tie, wanted.tie[found]))):
        problems.append(f"the version lacks {names(wanted, absent)}")
    unwanted = np.flatnonzero(~np.isin(catalog.tie, catalog.tie[theirs[found]]))
    if exact and len(unwanted):
        problems.append(f"the module lacks {names(catalog, unwanted)}")
    if len(wrong := misfits(wanted, catalog)):
        examples = [
            f"{wanted.names[row]!r} is {_show(wanted, row)} here and "
            f"{_show(catalog, theirs[row])} in the version"
            for row in wrong[:3]
        ]
        problems.append(first_few(examples, len(wrong)))
    if problems:
        raise LayoutMismatch(
            f"The destination does not fit: {'; '.join(problems)}; build it with the version's "
            "configuration and dtype, or pass a mapping of only the tensors that you want"
        )


def _show(manifest: Manifest, row: int) -> str:
    shape, dtype = manifest.tensor(row)
    return f"{dtype}{list(shape)}"
