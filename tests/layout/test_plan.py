"""Plans against plain indexing: tensors are real, and each element holds its global index."""

import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import boxes_in, shapes
from weightwire import Shard
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.catalog import needs_of
from weightwire.layout.plan import plan_for
from weightwire.memory.buffers import BufferPool
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.memory.tensors import memory_of
from weightwire.memory.window import open_window
from weightwire.protocol import selections


def carry_out(pieces, held, wanted):
    pool = BufferPool(4 * BLOCK_BYTES, 0)
    for piece in pieces:
        asked = selections.decode(selections.encode(piece.held), held.manifest)
        with (
            open_window(held, asked, pool) as source,
            open_window(wanted, piece.wanted, pool) as target,
        ):
            source.gather()
            for (origin, length), (address, room) in zip(source.runs, target.runs, strict=True):
                ADDRESS_SPACE[address : address + room] = ADDRESS_SPACE[origin : origin + length]
            target.scatter()


@given(st.lists(shapes, min_size=1, max_size=3), st.data())
def test_a_plan_fills_exactly_the_shards_that_its_source_covers(sizes, data):
    whole = {str(n): torch.arange(math.prod(s)).view(s) + 1000 * n for n, s in enumerate(sizes)}

    def draw_shards(make):
        return {
            name: [
                Shard(make(tensor[box.slices]), box.offset, tensor.shape)
                for box in data.draw(
                    st.lists(boxes_in(tensor.shape), min_size=1, max_size=3, unique=True)
                )
            ]
            for name, tensor in data.draw(st.permutations(list(whole.items())))
        }

    theirs = draw_shards(lambda view: view)
    ours = draw_shards(
        lambda view: torch.full(view.shape[::-1], -1).permute(*reversed(range(view.ndim)))
    )
    held, wanted = memory_of(theirs), memory_of(ours)
    plan = plan_for(needs_of(wanted.manifest, memory_of(whole).manifest, True), held.manifest)
    pieces = plan.pieces(np.flatnonzero(plan.covered), data.draw(st.integers(1, 500)))
    carry_out(pieces, held, wanted)

    filled = 0
    for row, (name, shard) in enumerate((n, s) for n, shards in ours.items() for s in shards):
        expected = whole[name][wanted.manifest.box(row).slices]
        available = torch.cat([source.tensor.flatten() for source in theirs[name]])
        assert plan.covered[row] == torch.isin(expected, available).all()
        assert torch.equal(
            shard.tensor, expected if plan.covered[row] else torch.full_like(expected, -1)
        )
        filled += expected.nbytes * plan.covered[row]
    assert sum(piece.nbytes for piece in pieces) == filled


@given(st.lists(st.booleans(), min_size=7, max_size=7))
def test_only_missing_blocks_are_planned(missing):
    held = memory_of({name: torch.ones(n, dtype=torch.uint8) for name, n in _SIZES.items()})
    ours = {name: torch.zeros(n, dtype=torch.uint8) for name, n in reversed(_SIZES.items())}
    wanted = memory_of(ours)
    plan = plan_for(needs_of(wanted.manifest, held.manifest, True), held.manifest)
    carry_out(plan.pieces(np.flatnonzero(missing), 2 * BLOCK_BYTES), held, wanted)
    blocks = [block for tensor in ours.values() for block in tensor.split(BLOCK_BYTES)]
    assert [(int(block.min()), int(block.max())) for block in blocks] == [(m, m) for m in missing]


@given(st.lists(st.booleans(), min_size=6, max_size=6), st.integers(1, 1000))
def test_slices_fill_exactly_the_blocks_that_are_asked_for(missing, column):
    whole = torch.arange(7 * 101 * 1001, dtype=torch.int32).view(7, 101, 1001) + 1
    halves = [
        Shard(whole[..., a:b], (0, 0, a), whole.shape) for a, b in ((0, column), (column, 1001))
    ]
    held, wanted = memory_of({"w": halves}), memory_of({"w": (ours := torch.zeros_like(whole))})
    plan = plan_for(needs_of(wanted.manifest, wanted.manifest, True), held.manifest)
    carry_out(plan.pieces(np.flatnonzero(missing), BLOCK_BYTES), held, wanted)
    blocks = (tensor.flatten().split(BLOCK_BYTES // 4) for tensor in (ours, whole))
    for block, expected, asked in zip(*blocks, missing, strict=True):
        assert torch.equal(block, expected * asked)


_SIZES = {"a": 3 * BLOCK_BYTES + 1, "b": 5, "c": 2 * BLOCK_BYTES}
