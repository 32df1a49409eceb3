"""A holder's work for slices, which have no digests until somebody asks for them.

It digests each slice, and only then the blocks that it was cut from. In that order, a change at any
moment fails either the holder's check of those blocks or the reader's check of the slice.
"""

from typing import NamedTuple

import numpy as np

from weightwire.layout.blocks import BLOCK_BYTES, batches
from weightwire.layout.columns import Ints, spread
from weightwire.layout.slices import Slices
from weightwire.memory import gil
from weightwire.memory.base import Memory
from weightwire.memory.buffers import BufferPool
from weightwire.memory.digests import XXH3, Digests, digest_runs
from weightwire.memory.window import Window, digest_blocks

_STEP_BYTES = 1 << 20  # Packed and digested while it is in the CPU's cache.


class Cut(NamedTuple):
    digests: Digests
    blocks: Ints
    block_digests: Digests  # Of the memory's own kind.


def cut(window: Window, slices: Slices, kind: str) -> Cut:
    """Gather a window that is open on these slices, and digest them."""
    memory = window.memory
    placement = memory.placement
    if not (placement.regions.plain and kind == XXH3) or memory.is_mapped or gil.is_contended():
        window.gather()
        digests, blocks = window.digests(kind), slices.blocks_cut_from(memory.manifest)
        return Cut(digests, blocks, digest_again(memory, blocks))

    # Each block is checked once, after the last slice that was cut from it.
    first, count, _ = slices.blocks(memory.manifest)
    spanned, by = spread(first, count)[::-1], np.repeat(np.arange(len(count)), count)[::-1]
    last = np.sort(np.unique(spanned, return_index=True)[1])[::-1]
    blocks, due = spanned[last], by[last]
    ends = [step.stop for step in batches(window.runs[:, 1], _STEP_BYTES)]
    steps = np.split(window.runs, ends), np.split(placement.runs[blocks], due.searchsorted(ends))
    of_slices, of_blocks = [], []
    for _, runs, block_runs in zip(window.gather_in_steps(ends), *steps, strict=False):
        of_slices.append(digest_runs(kind, runs))
        of_blocks.append(digest_runs(kind, block_runs))
    return Cut(np.concatenate(of_slices), blocks, np.concatenate(of_blocks))


def digest_again(memory: Memory, blocks: Ints) -> Digests:
    """With a buffer of its own, because the caller may be holding the pool's last."""
    scratch = BufferPool(BLOCK_BYTES, patience=0)
    return digest_blocks(memory, memory.placement.digest_kind, scratch, blocks)
