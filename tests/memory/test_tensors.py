import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import weightwire as ww
from weightwire.memory.buffers import BufferPool, NoFreeBuffer
from weightwire.memory.tensors import memory_of


def freed(offset):
    tensor = torch.ones(100_000)[offset : offset + 10]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(3, device="meta"), "meta device"),
        (lambda: torch.ones(100_000, device="meta")[50_000:50_001], "meta device"),
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.ones(3, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(3, dtype=torch.complex64).conj().imag, "negated"),
        (lambda: torch.empty(3, dtype=torch.bits8), "not supported"),
        (lambda: freed(0), "freed"),
        (lambda: freed(50_000), "freed"),
        (lambda: TwoTensor(torch.ones(2), torch.ones(2)), "is a TwoTensor"),
        (lambda: nn.UninitializedParameter(), "not initialised"),
        (lambda: torch.ones(2).numpy(), "is a ndarray"),
        (lambda: [torch.ones(2)], "is a list"),
        (lambda: None, "is a NoneType"),
    ],
)
def test_what_is_not_plain_bytes_is_refused_by_name(make, message):
    with pytest.raises(ww.InvalidInput, match=f"^'bad' .*{message}"):
        memory_of({"good": torch.ones(2), "bad": make()})


def test_a_subclass_that_only_adds_attributes_is_plain():
    class Annotated(nn.Parameter):
        pass

    parameter = Annotated(torch.ones(2))
    assert memory_of({"w": parameter}).placement.runs.tolist() == [[parameter.data_ptr(), 8]]


@pytest.mark.parametrize("box", [((3,), (4,)), ((-1,), (4,)), ((0, 0), (4, 4)), ((0.5,), (4,))])
def test_a_shard_lies_inside_its_tensor(box):
    with pytest.raises(ww.InvalidInput, match="Shard"):
        ww.Shard(torch.ones(2), *box)


def test_inspecting_leaves_a_storage_resizable():
    tensor = torch.ones(10)
    memory = memory_of({"w": tensor})
    assert memory.still_allocated([0])
    tensor.untyped_storage().resize_(0)
    assert not memory.still_allocated([0])


@pytest.mark.parametrize("nbytes", [512 << 10, 3_000_000, 128 << 20, 10**10])
def test_a_pool_stays_within_its_bytes(nbytes):
    pool = BufferPool(nbytes, 0)
    assert nbytes / 2 < pool.slots * pool.slot_bytes <= nbytes


def test_a_pool_reuses_its_buffers_and_makes_no_more():
    pool = BufferPool(512 << 10, 0.01)
    with pool.borrow(pinned=False) as first, pytest.raises(NoFreeBuffer), pool.borrow(pinned=False):
        pass
    with pool.borrow(pinned=False) as again:
        assert again is first
