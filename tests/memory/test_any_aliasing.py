"""However tensors alias each other, a pull is exact, or refused with nothing written."""

import uuid

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import weightwire as ww
from tests.support.strategies import views_of


@pytest.fixture(scope="module")
def client(server):
    with ww.connect(server, timeout=20) as client:
        yield client


@given(data=st.data())
def test_a_pull_is_exact_or_refused(client, data):
    values, places = torch.arange(120) % data.draw(st.sampled_from([1, 2, 120])), torch.arange(120)
    views = data.draw(st.lists(views_of(values), min_size=1, max_size=3))
    theirs = dict(zip("abcd", [*views, data.draw(st.sampled_from(views))], strict=False))
    layouts = {}
    for name, view in theirs.items():
        alike = st.just((view.stride(), view.storage_offset()))
        other = st.tuples(st.tuples(*[st.integers(0, 9)] * view.ndim), st.integers(0, 30))
        layouts[name] = (view.shape, *data.draw(alike | other))
    storage = torch.full((120,), -1)
    ours = {name: storage.as_strided(*layout) for name, layout in layouts.items()}

    wanted = {
        pair
        for name, layout in layouts.items()
        for pair in zip(
            places.as_strided(*layout).flatten().tolist(),
            theirs[name].flatten().tolist(),
            strict=True,
        )
    }
    with client.publish(model := uuid.uuid4().hex, "1", theirs):
        if len(dict(wanted)) == len(wanted):
            client.pull(model, "1", ours).release()
            assert storage.tolist() == [dict(wanted).get(place, -1) for place in range(120)]
        else:
            with pytest.raises(ww.LayoutMismatch):
                client.pull(model, "1", ours)
            assert storage.tolist() == [-1] * 120
