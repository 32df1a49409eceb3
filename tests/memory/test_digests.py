import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from tests.support import layouts, strategies  # noqa: F401  It seeds Hypothesis.
from tests.support.devices import passing_tensors_on
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.memory import digests
from weightwire.memory.buffers import BufferPool
from weightwire.memory.tensors import memory_of
from weightwire.memory.window import digest_blocks

WORDS = BLOCK_BYTES // 4


def table(tensors, kind, device="cpu"):
    with passing_tensors_on(device):
        return digest_blocks(memory_of(tensors), kind, BufferPool(8 << 20, 5)).tolist()


def blocks_of(tensors):
    data = map(layouts.raw, tensors.values())
    return [
        whole[at : at + BLOCK_BYTES] for whole in data for at in range(0, len(whole), BLOCK_BYTES)
    ]


@pytest.mark.parametrize("device", ["cpu", "staged"])
@pytest.mark.parametrize("tensors", [layouts.strided_values, layouts.oddities])
def test_digests_are_those_of_the_row_major_bytes(tensors, device):
    tensors, weights = tensors(), digests.sum64_weights().tolist()

    def sum64(block):
        words = np.frombuffer(block + bytes(-len(block) % 4), "<i4").tolist()
        return sum(map(int.__mul__, words, weights)) % 2**64

    assert table(tensors, "xxh3", device) == list(map(xxhash.xxh3_64_intdigest, blocks_of(tensors)))
    assert table(tensors, "sum64", device) == list(map(sum64, blocks_of(tensors)))


def test_xxh3_is_the_same_while_it_keeps_the_gil(monkeypatch):
    monkeypatch.setattr(digests.gil, "is_contended", lambda: True)
    tensors = layouts.plain(count=1)
    assert table(tensors, "xxh3") == list(map(xxhash.xxh3_64_intdigest, blocks_of(tensors)))


@given(st.lists(st.integers(0, WORDS - 1), min_size=2, max_size=2, unique=True), st.integers(0, 31))
def test_sum64_notices_flips_and_swaps(places, bit):
    words = torch.zeros(WORDS, dtype=torch.int32)
    mask = int(np.uint32(1 << bit).view(np.int32))
    seen = {table({"w": words}, "sum64")[0]}
    for values in ((mask, 0), (0, mask), (mask, mask)):
        words[places] = torch.tensor(values, dtype=torch.int32)
        seen.add(table({"w": words}, "sum64")[0])
    assert len(seen) == 4
