"""Hypothesis strategies. Importing this makes every property test seeded and quick."""

from hypothesis import settings
from hypothesis import strategies as st

from weightwire.layout.boxes import Box

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")

shapes = st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple)


@st.composite
def boxes_in(draw, shape):
    offset = [draw(st.integers(0, size - 1)) for size in shape]
    sizes = [draw(st.integers(1, size - at)) for size, at in zip(shape, offset, strict=True)]
    return Box(tuple(offset), tuple(sizes))


@st.composite
def views_of(draw, storage):
    """Any strided view of a flat tensor, including one that repeats its elements."""
    shape = draw(st.lists(st.integers(1, 4), max_size=3))
    strides = [draw(st.integers(0, 9)) for _ in shape]
    return storage.as_strided(shape, strides, draw(st.integers(0, 20)))
