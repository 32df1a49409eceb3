"""Plans against plain indexing: tensors are real, and each element holds its global index."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.strategies import boxes_in, shapes
from weightwire import LayoutMismatch, Shard
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.boxes import Box
from weightwire.layout.catalog import needs_of
from weightwire.layout.ledger import Ledger
from weightwire.layout.plan import plan_for
from weightwire.layout.survey import shared_among, survey_of
from weightwire.memory.buffers import BufferPool
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.memory.tensors import memory_of
from weightwire.memory.window import open_window
from weightwire.protocol import selections

POOL = BufferPool(16 * BLOCK_BYTES, 0)
BLANK = -1


def carry_out(plan, parcels, held, wanted, max_bytes=2 * BLOCK_BYTES):
    for piece in plan.pieces(held.manifest, parcels, max_bytes):
        asked = selections.decode(selections.encode(piece.held), held.manifest)
        with (
            open_window(held, asked, POOL) as source,
            open_window(wanted, plan.wanted.take(piece.parcels), POOL) as ours,
        ):
            source.gather()
            for (origin, length), (address, room) in zip(source.runs, ours.runs, strict=True):
                ADDRESS_SPACE[address : address + room] = ADDRESS_SPACE[origin : origin + length]
            ours.scatter()


def numbered(sizes):
    return {
        str(n): torch.arange(math.prod(size), dtype=torch.int32).view(size) + (n << 24)
        for n, size in enumerate(sizes)
    }


def blank(view, transposed):
    if not transposed:
        return torch.full(view.shape, BLANK, dtype=view.dtype)
    order = reversed(range(view.ndim))
    return torch.full(view.shape[::-1], BLANK, dtype=view.dtype).permute(*order)


def cut(whole, boxes, make=lambda view: view):
    return {
        name: [Shard(make(whole[name][b.slices]), b.offset, whole[name].shape) for b in some]
        for name, some in boxes.items()
    }


@st.composite
def any_boxes(draw, whole):
    """Of some of the tensors, in any order. They may overlap, and leave gaps."""
    names = draw(st.lists(st.sampled_from(list(whole)), min_size=1, unique=True))
    return {
        name: draw(st.lists(boxes_in(whole[name].shape), min_size=1, max_size=3, unique=True))
        for name in names
    }


@st.composite
def partitions(draw, box, depth=3):
    """Nested cuts along any axes, which need not form a grid."""
    axis = draw(st.integers(0, len(box.shape) - 1))
    if not depth or box.shape[axis] == 1:
        return [box]
    ends = draw(st.sets(st.integers(1, box.shape[axis] - 1), max_size=2))
    parts = []
    for start, end in pairwise([0, *sorted(ends), box.shape[axis]]):
        offset, shape = list(box.offset), list(box.shape)
        offset[axis], shape[axis] = offset[axis] + start, end - start
        parts += draw(partitions(Box(tuple(offset), tuple(shape)), depth - 1))
    return parts


@st.composite
def rank_boxes(draw, whole, depth=3):
    """Every element is on exactly one of a few ranks."""
    ranks = [{} for _ in range(draw(st.integers(1, 4)))]
    for name, tensor in whole.items():
        for box in draw(partitions(Box((0,) * tensor.ndim, tuple(tensor.shape)), depth)):
            ranks[draw(st.integers(0, len(ranks) - 1))].setdefault(name, []).append(box)
    return ranks


def depth_of(whole, layouts):
    depth = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}
    for boxes in layouts:
        for name, box in ((name, box) for name, some in boxes.items() for box in some):
            depth[name][box.slices] += 1
    return depth


@given(st.lists(shapes, min_size=1, max_size=3), st.booleans(), st.data())
def test_a_plan_fills_what_its_sources_have_once_and_knows_the_gaps(sizes, transposed, data):
    whole = numbered(sizes)
    layouts = data.draw(st.lists(any_boxes(whole), min_size=1, max_size=4))
    boxes = data.draw(any_boxes(whole))
    ours = cut(whole, boxes, lambda view: blank(view, transposed))
    sources, wanted = [memory_of(cut(whole, layout)) for layout in layouts], memory_of(ours)
    needs = needs_of(wanted.manifest, memory_of(whole).manifest, False, False)
    plan = plan_for(needs, [source.manifest for source in sources])
    left = np.ones(len(plan), dtype=bool)
    for source in sources:
        parcels = plan.supply(source.manifest).parcels
        carry_out(plan, parcels[left[parcels]], source, wanted, data.draw(st.integers(1, 500)))
        left[parcels] = False

    depth, filled, gaps = depth_of(whole, layouts), 0, 0
    for name, shards in ours.items():
        for shard, box in zip(shards, boxes[name], strict=True):
            available = depth[name][box.slices] > 0
            assert torch.equal(shard.tensor, whole[name][box.slices].where(available, BLANK))
            filled, gaps = filled + available.sum(), gaps + (~available).sum()
    assert (left.any(), plan.nbytes.sum(), plan.gaps.volume.sum()) == (False, 4 * filled, gaps)


LARGE = st.sampled_from([(700_001,), (1200, 611), (7, 101, 1001), (3, 300_007), (3, 2, 40, 4099)])


@settings(max_examples=60)
@given(st.lists(shapes | LARGE, min_size=1, max_size=2), st.booleans(), st.randoms(), st.data())
def test_changing_sources_in_mid_pull_reads_each_byte_once(sizes, transposed, random, data):
    whole = numbered(sizes)
    boxes = data.draw(any_boxes(whole))
    ours = cut(whole, boxes, lambda view: blank(view, transposed))
    wanted = memory_of(ours)
    ledger = Ledger(needs_of(wanted.manifest, memory_of(whole).manifest, False, False))
    rows = [
        (s.tensor, whole[n][b.slices]) for n in ours for s, b in zip(ours[n], boxes[n], strict=True)
    ]
    blocks, moved, complete = wanted.manifest.blocks, 0, []

    for share in (0.3, 0.5, 1):
        layouts = data.draw(rank_boxes(whole, depth=2))
        sources = [memory_of(cut(whole, layout, torch.clone)) for layout in layouts]
        if not ledger.is_covered_by([source.manifest for source in sources]):
            ledger.adopt(ledger.draft([source.manifest for source in sources]))
        for source in sources:
            plan = ledger.plan
            parcels = np.intersect1d(
                plan.supply(source.manifest).parcels, ledger.missing(range(99))
            )
            parcels = (
                parcels[[random.random() <= share for _ in parcels]] if len(parcels) else parcels
            )
            carry_out(plan, parcels, source, wanted)
            moved += plan.nbytes[parcels].sum()
            for block in ledger.finish(parcels).tolist():
                complete.append(block)
                stretch = slice(
                    start := blocks.start[block] // 4, start + blocks.length[block] // 4
                )
                assert torch.equal(*(t.flatten()[stretch] for t in rows[blocks.row[block]]))
    assert ledger.is_done
    assert (sorted(complete), moved) == (list(range(len(blocks))), wanted.manifest.nbytes)
    assert all(torch.equal(*pair) for pair in rows)


@given(st.lists(st.booleans(), min_size=6, max_size=6), st.integers(1, 1000))
@settings(max_examples=40)
def test_blocks_that_are_right_already_are_not_written(missing, column):
    whole = numbered([(7, 101, 1001)])["0"] + 1
    halves = [
        Shard(whole[..., a:b], (0, 0, a), whole.shape) for a, b in ((0, column), (column, 1001))
    ]
    held, wanted = memory_of({"w": halves}), memory_of({"w": (ours := torch.zeros_like(whole))})
    ledger = Ledger(needs_of(wanted.manifest, wanted.manifest, True, False))
    ledger.skip(np.flatnonzero(~np.array(missing)))
    plan = ledger.draft([held.manifest])
    carry_out(plan, np.arange(len(plan)), held, wanted)
    blocks = (tensor.flatten().split(BLOCK_BYTES // 4) for tensor in (ours, whole))
    for block, expected, asked in zip(*blocks, missing, strict=True):
        assert torch.equal(block, expected * asked)


@given(st.lists(shapes, min_size=1, max_size=3), st.data())
def test_a_survey_finds_every_gap_and_every_part_that_ranks_share(sizes, data):
    whole = numbered(sizes)
    layouts = data.draw(rank_boxes(whole) | st.just([]))
    layouts += data.draw(st.lists(any_boxes(whole), min_size=not layouts, max_size=2))
    manifests = tuple(memory_of(cut(whole, layout, torch.clone)).manifest for layout in layouts)
    depth = {name: d for name, d in depth_of(whole, layouts).items() if d.any()}
    if holes := [name for name, d in depth.items() if not d.all()]:
        with pytest.raises(LayoutMismatch, match=f"No rank holds .*'{holes[0]}'"):
            survey_of(tuple(enumerate(manifests)))
        return
    catalog = survey_of(tuple(enumerate(manifests)))
    assert {name: catalog.tensor(row)[0] for name, row in catalog.row_of.items()} == {
        name: d.shape for name, d in depth.items()
    }
    shared = sum(int((d > 1).sum()) for d in depth.values())
    assert shared_among(catalog, manifests).nbytes.sum() == 4 * shared


def test_rows_that_line_up_move_as_the_sources_own_blocks():
    whole = numbered([(4096, 512)])
    ranks = [memory_of(cut(whole, {"0": [Box((n, 0), (1024, 512))]})) for n in range(0, 4096, 1024)]
    wanted = memory_of(cut(whole, {"0": [Box((2048, 0), (2048, 512))]}, torch.clone))
    needs = needs_of(wanted.manifest, memory_of(whole).manifest, False, False)
    plan = plan_for(needs, [rank.manifest for rank in ranks])
    assert plan is plan_for(needs, [rank.manifest for rank in reversed(ranks)])
    supplied = [plan.supply(rank.manifest).block.tolist() for rank in ranks]
    assert (supplied, plan.is_block.all()) == ([[], [], [0, 1, 2, 3], [0, 1, 2, 3]], True)
