"""A version's catalog, and whether a destination fits it. Every refusal here precedes any write."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import repeat

import numpy as np

from weightwire.errors import LayoutMismatch, first_few
from weightwire.layout.boxes import Box
from weightwire.layout.columns import Ints, distinct, ints, with_width
from weightwire.layout.dtypes import CASTABLE
from weightwire.layout.manifest import Manifest
from weightwire.layout.tiling import Boxes
from weightwire.layout.weak_cache import remembered


@dataclass(frozen=True, eq=False)
class Needs:
    """What must happen to fill a destination. All rows are rows of `wanted`."""

    wanted: Manifest
    catalog: Manifest
    boxes: Boxes  # Those of the rows to read from sources, in the version's own order.
    box_tensors: Ints  # For each of those, the catalog's row that leads its tied group.
    copies: list[tuple[int, int]]  # (from, to): tied in the version only, so they travel once.
    contested: list[tuple[int, int]]  # Tied in the destination only, so their bytes must agree.

    @cached_property
    def order(self) -> Ints:
        """The blocks to read. The version's own order suits its files, and all who relay it."""
        return self.wanted.blocks.of(self.boxes.row)

    @cached_property
    def tensor_of(self) -> Ints:
        """`box_tensors`, by wanted row."""
        tensors = np.full(len(self.wanted), -1, dtype=np.int64)
        tensors[self.boxes.row] = self.box_tensors
        return tensors

    @cached_property
    def whole(self) -> bool:
        """Whether the destination has each of the version's tensors in one shard, and uncast."""
        wanted, rows, tensors = self.wanted, self.boxes.row, self.box_tensors
        intact = (wanted.shape == wanted.global_shape).all(axis=1)[rows]
        intact &= wanted.dtype[rows] == self.catalog.dtype[tensors]
        return len(distinct(tensors[intact])) == np.count_nonzero(self.catalog.own_bytes)


@remembered
def catalog_rows(manifest: Manifest, catalog: Manifest) -> Ints:
    """The catalog's row for each row's name, or -1."""
    if manifest.names == catalog.names:
        return np.arange(len(manifest), dtype=np.int64)
    return ints(list(map(catalog.row_of.get, manifest.names, repeat(-1))))


@remembered
def misshapen(manifest: Manifest, catalog: Manifest) -> Ints:
    """The rows whose tensor has another shape in the catalog."""
    theirs = catalog_rows(manifest, catalog)
    rows = np.flatnonzero(theirs >= 0)
    theirs = theirs[rows]
    shapes = with_width(catalog.global_shape[theirs], manifest.width, 1)
    wrong: Ints = rows[
        (manifest.ndim[rows] != catalog.ndim[theirs])
        | (manifest.global_shape[rows] != shapes).any(axis=1)
    ]
    return wrong


@lru_cache(maxsize=8)
def needs_of(wanted: Manifest, catalog: Manifest, exact: bool, cast: bool) -> Needs:
    """Match a destination with a version. With `exact`, it must want every tensor."""
    theirs = catalog_rows(wanted, catalog)
    _refuse_mismatch(wanted, catalog, theirs, exact, cast)

    # The first name of a tied group that the version has stands for the group.
    named = np.flatnonzero((theirs >= 0) & (wanted.own_bytes[wanted.tie] > 0))
    leaders, first, group = np.unique(wanted.tie[named], return_index=True, return_inverse=True)
    tensors = catalog.tie[theirs[named]]
    disagrees = tensors != tensors[first][group]
    contested = zip(named[first][group][disagrees].tolist(), named[disagrees].tolist(), strict=True)
    tensors = tensors[first]

    read = np.ones(len(leaders), dtype=bool)
    copies = []
    origins: dict[tuple[int, int, Box], int] = {}
    for place in np.flatnonzero(np.isin(tensors, catalog.tie[~catalog.leads])).tolist():
        row = int(leaders[place])
        same = (int(tensors[place]), int(wanted.dtype[row]), wanted.box(row))
        if (origin := origins.setdefault(same, row)) != row:
            copies.append((origin, row))
            read[place] = False
    order = np.flatnonzero(read)[np.argsort(tensors[read], kind="stable")]
    rows = leaders[order]
    boxes = Boxes(rows, wanted.offset[rows], wanted.offset[rows] + wanted.shape[rows])
    return Needs(wanted, catalog, boxes, tensors[order], copies, list(contested))


def _refuse_mismatch(
    wanted: Manifest, catalog: Manifest, theirs: Ints, exact: bool, cast: bool
) -> None:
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
    rows = np.flatnonzero(found)
    other = rows[wanted.dtype[rows] != catalog.dtype[theirs[rows]]]
    floats = np.isin(wanted.dtype[other], CASTABLE) & np.isin(
        catalog.dtype[theirs[other]], CASTABLE
    )
    unfit = misshapen(wanted, catalog), other[~floats] if cast else other
    if len(wrong := distinct(np.concatenate(unfit))):
        examples = [
            f"{wanted.names[row]!r} is {wanted.show(row)} here and "
            f"{catalog.show(theirs[row])} in the version"
            for row in wrong[:3]
        ]
        problems.append(first_few(examples, len(wrong)))
    if problems:
        casts = ""
        if cast and not floats.all():
            casts = " (casts are only among float32, float16 and bfloat16)"
        elif not cast and floats.any():
            casts = " (`cast=True` converts among float32, float16 and bfloat16)"
        raise LayoutMismatch(
            f"The destination does not fit: {'; '.join(problems)}; build it with the version's "
            f"configuration and dtype{casts}, or pass a mapping of only the tensors that you want"
        )
