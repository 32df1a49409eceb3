import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import boxes_in, shapes
from weightwire.layout.blocks import BATCH_BLOCKS, aligned, batches
from weightwire.layout.boxes import split, stretch


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def elements(shape, boxes):
    return [n for box in boxes for n in numbered(shape)[box.slices].ravel().tolist()]


@given(shapes, st.data())
def test_a_stretch_lists_its_elements_in_order(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    boxes = list(stretch(shape, start, stop))
    assert elements(shape, boxes) == list(range(start, stop))
    assert len(boxes) < 2 * len(shape)


@given(shapes, st.integers(1, 40), st.data())
def test_splitting_keeps_every_element_and_the_limit(shape, limit, data):
    box = data.draw(boxes_in(shape))
    parts = list(split(box, limit))
    assert elements(shape, parts) == elements(shape, [box])
    assert all(part.volume <= limit for part in parts)


@given(st.lists(st.integers(1, 100), max_size=50), st.integers(1, 60), st.integers(1, 10**5))
def test_batches_take_every_block_once_and_fit_their_buffer(lengths, repeats, limit):
    lengths = np.array(lengths * repeats, dtype=np.int64)
    found = list(batches(lengths, limit))
    assert [n for batch in found for n in range(batch.start, batch.stop)] == list(
        range(len(lengths))
    )
    for batch in found:
        assert len(lengths[batch]) <= BATCH_BLOCKS
        assert aligned(lengths[batch]).sum() <= limit or len(lengths[batch]) == 1
