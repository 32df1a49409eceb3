import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import views_of
from weightwire.memory.tensors import memory_of

PLACES = torch.arange(120, dtype=torch.int32)
several = st.lists(views_of(PLACES), min_size=1, max_size=4)


def memory(views):
    return memory_of({str(n): view for n, view in enumerate(views)})


def places(views):
    return [place for view in views for place in view.flatten().tolist()]


@given(several, several)
def test_memories_overlap_exactly_when_they_share_an_element(a, b):
    assert memory(a).overlaps(memory(b)) == bool(set(places(a)) & set(places(b)))


@given(several)
def test_rows_that_are_not_tangled_share_nothing(views):
    placement = memory(views).placement
    leaders = [row for row in range(len(views)) if placement.manifest.leads[row]]
    everything = places(views[row] for row in leaders)
    for row in set(leaders) - set(placement.tangled_rows.tolist()):
        assert all(everything.count(place) == 1 for place in places([views[row]]))
    for row, leader in enumerate(placement.manifest.tie):
        assert torch.equal(views[row], views[leader])


def test_interleaved_views_are_not_tangled():
    fused = PLACES.view(10, 12)
    assert not len(memory([fused[:, :4], fused[:, 4::2], fused[:, 5::2].T]).placement.tangled_rows)
