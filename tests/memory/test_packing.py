import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import views_of
from weightwire.memory.buffers import BufferPool
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.memory.tensors import memory_of
from weightwire.memory.window import open_window


@given(st.sampled_from([torch.uint8, torch.int16, torch.int64, torch.complex128]), st.data())
def test_many_small_views_pack_and_unpack_as_torch_would(dtype, data):
    forms = [data.draw(views_of(torch.empty(128))) for _ in range(3)]
    parents = [(torch.arange(128) + n).to(dtype) for n in range(30)]
    expected = [parent.clone() for parent in parents]

    def views(some):
        cuts = [(form.shape, form.stride(), form.storage_offset()) for form in forms] * 10
        return [parent.as_strided(*cut) for parent, cut in zip(some, cuts, strict=True)]

    memory = memory_of({str(n): view for n, view in enumerate(views(parents))})
    with open_window(memory, slice(0, 30), BufferPool(1 << 20, 0)) as window:
        window.gather()
        for view, (address, length) in zip(views(parents), window.runs.tolist(), strict=True):
            packed = torch.frombuffer(ADDRESS_SPACE[address : address + length], dtype=dtype)
            assert torch.equal(packed, view.flatten())
            packed.add_(50)
        window.scatter()
    for parent, where in zip(expected, views([torch.arange(128)] * 30), strict=True):
        parent[where.flatten().unique()] += 50
    assert all(map(torch.equal, parents, expected))
