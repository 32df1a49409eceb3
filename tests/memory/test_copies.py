import random

import pytest
import torch

from weightwire.memory import copies
from weightwire.memory.copies import copy_tensors

DTYPES = (torch.uint8, torch.bfloat16, torch.float32, torch.complex64)


@pytest.fixture(autouse=True)
def small_turns(monkeypatch):
    monkeypatch.setattr(copies, "_BYTES_PER_TURN", 256)
    monkeypatch.setattr(copies, "_BYTES_PER_MOVE", 100)  # It ends in the middle of elements.


def random_view(pick, memory, shape):
    """Somewhere inside `memory`, so that a byte too many would show."""
    rows, columns = shape
    flat = memory[(start := pick.randrange(1, 9)) : start + 2 * rows * columns]
    return pick.choice(
        [
            flat[: rows * columns].view(shape),
            flat[: rows * columns].view(shape),
            flat[: rows * columns].view(columns, rows).t(),
            flat[::2].view(shape),
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_it_copies_as_torch_does(seed):
    pick, pairs, memories = random.Random(seed), [], []
    values = torch.Generator().manual_seed(seed)
    for _ in range(30):
        shape, dtype = (pick.randrange(12), pick.randrange(1, 12)), pick.choice(DTYPES)
        source = torch.randn(300, dtype=torch.complex64, generator=values).mul(50)
        source = source if dtype.is_complex else source.real.abs().to(dtype)
        source = random_view(pick, source, shape)
        source = source.conj() if pick.random() < 0.5 else source
        dtype = pick.choice([dtype, dtype, torch.complex128])
        ours, theirs = torch.full((2, 300), 7, dtype=dtype)
        place = pick.random()
        pairs.append((random_view(random.Random(place), ours, shape), source))
        random_view(random.Random(place), theirs, shape).copy_(source)
        memories.append((ours, theirs))
    assert {copies._is_a_move(*pair) for pair in pairs} == {True, False}
    copy_tensors(pairs)
    assert all(torch.equal(ours, theirs) for ours, theirs in memories)


def test_autograd_learns_that_a_saved_parameter_was_written():
    parameter = torch.nn.Parameter(torch.ones(1000))
    loss = (parameter * parameter).sum()
    copy_tensors([(parameter, torch.zeros(1000))])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_writes_a_tensor_that_was_made_in_inference_mode():
    with torch.inference_mode():
        target = torch.zeros(1000)
    copy_tensors([(target, torch.ones(1000))])
    assert target.eq(1).all()


def test_the_owner_can_still_free_a_storage_as_fsdp_does():
    target, source = torch.zeros(1000), torch.ones(1000)
    copy_tensors([(target, source)])
    assert [each.untyped_storage().resize_(0).nbytes() for each in (target, source)] == [0, 0]
