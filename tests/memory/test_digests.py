import numpy as np
import pytest
import torch
import xxhash
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support import layouts, strategies  # noqa: F401  It seeds Hypothesis.
from tests.support.devices import passing_tensors_on
from weightwire.layout.blocks import BLOCK_BYTES, batches
from weightwire.memory import digests
from weightwire.memory.buffers import BufferPool
from weightwire.memory.tensors import memory_of
from weightwire.memory.window import digest_blocks, open_window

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


def test_short_blocks_digested_together_have_the_digests_that_each_has_alone():
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, 1 << 20, dtype=np.uint8)
    lengths = rng.choice([4, 7, 43008, 43008, 131068, 131072], 200)
    runs = np.column_stack((data.ctypes.data + rng.integers(0, 1 << 19, 200), lengths))
    assert digests.digest_runs("sum64", runs).tolist() == digests._sum64_one_by_one(runs)


def sum64_by_torch(data):
    return table({"w": torch.from_numpy(data)}, "sum64", "staged")


def swapped(rows, first, second):
    other = rows.copy()
    other[[first, second]] = rows[[second, first]]
    return other


def hadamard(rows, columns):
    """Its rows differ only in their signs, half one way and half the other."""
    matrix = np.ones((1, 1), dtype=np.float32)
    while len(matrix) < rows:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix[:, :columns].copy()


def rows_of(style, count, width, rng):
    """Bytes, in the patterns that are hardest for a sum."""
    noise = rng.integers(256, size=(count, width), dtype=np.uint8)
    if style == "noise":
        return noise
    if style == "constant":
        return np.repeat(noise[:, :1], width, axis=1)
    if style == "sparse":
        rows = np.zeros_like(noise)
        rows[np.arange(count), rng.integers(width, size=count)] = 0x80
        return rows
    itemsize = {"signs of fp8": 1, "signs of bf16": 2, "signs of fp32": 4}[style]
    is_last_byte = np.arange(width) % itemsize == min(itemsize, width) - 1
    return noise[0] & 0x7F | noise & (0x80 * is_last_byte).astype(np.uint8)


STYLES = st.sampled_from(
    ["noise", "constant", "sparse", "signs of fp8", "signs of bf16", "signs of fp32"]
)
SIZES = st.sampled_from([61, 4099, BLOCK_BYTES, BLOCK_BYTES + 50_000])
SEEDS = st.integers(0, 2**32).map(np.random.default_rng)


def test_the_weights_have_what_the_proofs_need():
    weights = digests.sum64_weights()
    assert len(weights) == WORDS
    assert (weights % 2 == 1).all()
    low_bits = np.sort(np.concatenate((weights, -weights)) % 2**33)
    assert np.diff(low_bits).all()


def test_sum64_keeps_its_value_for_it_is_part_of_the_protocol():
    assert sum64_by_torch(np.arange(WORDS, dtype=np.int32)) == [0xF594208506CA8B5E]


@given(SIZES, st.booleans(), SEEDS)
def test_sum64_catches_one_flipped_bit_and_two(size, is_blank, rng):
    data = rng.integers(1 if is_blank else 256, size=size, dtype=np.uint8)
    seen, bit = [sum64_by_torch(data)], np.uint8(1 << rng.integers(8))
    for place in rng.choice(size, 2, replace=False):
        data[place] ^= bit
        seen.append(sum64_by_torch(data))
    assert seen[0] != seen[1] != seen[2] != seen[0]


def test_sum64_catches_each_bit_of_a_block_that_ends_within_a_word():
    flips = np.packbits(np.eye(8 * 11 + 1, 8 * 11, dtype=bool), axis=1)  # The last has none.
    tensors = {str(n): torch.from_numpy(row) for n, row in enumerate(flips)}
    assert len(set(table(tensors, "sum64", "staged"))) == len(flips)


@pytest.mark.parametrize(
    "widths",
    [st.sampled_from([1, 2, 4, 8]), st.integers(3, 3000)],
    ids=["words", "rows"],
)
@settings(max_examples=120)
@given(st.data(), STYLES, SIZES, SEEDS)
def test_sum64_catches_a_swap_in_every_block_that_it_changes(widths, data, style, size, rng):
    width = data.draw(widths)
    rows = rows_of(style, max(size // width, 2), width, rng)
    first = rng.integers(len(rows))
    unlike = np.flatnonzero((rows != rows[first]).any(axis=1))
    assume(len(unlike))
    after = swapped(rows, first, rng.choice(unlike))
    caught = np.array(sum64_by_torch(rows), np.uint64) != np.array(sum64_by_torch(after), np.uint64)
    assert set(np.flatnonzero(caught)) == set(np.flatnonzero(rows != after) // BLOCK_BYTES)


def test_sum64_catches_two_whole_blocks_that_change_places():
    rows = rows_of("signs of fp32", 2, BLOCK_BYTES, np.random.default_rng(0))
    first, second = sum64_by_torch(rows)
    assert sum64_by_torch(swapped(rows, 0, 1)) == [second, first] != [first, second]


@pytest.mark.parametrize("shape", [(256, 256), (1024, 128), (2048, 64)])
def test_sum64_catches_every_swap_of_rows_in_a_hadamard_matrix(shape):
    """Too many to try one by one, but a sum can be taken row by row."""
    rows = hadamard(*shape).view(np.int32)
    weights = digests.sum64_weights()[: rows.size].reshape(shape)
    distinct = rows[: shape[1]].astype(np.int64)  # After these, they repeat.
    adds = (distinct @ weights.T)[np.arange(len(rows)) % len(distinct)]  # [row, place]
    change = adds + adds.T - adds.diagonal() - adds.diagonal()[:, None]
    assert np.count_nonzero(change == 0) == len(rows) ** 2 // len(distinct)
    (before,), (after,) = sum64_by_torch(rows), sum64_by_torch(swapped(rows, 37, 248))
    assert (after - before) % 2**64 == int(change[37, 248]) % 2**64


@pytest.mark.parametrize(
    "tensors",
    [
        lambda: layouts.plain(count=4),
        lambda: {"w": layouts.noise((1500, 1500), torch.bfloat16).T},
        lambda: layouts.experts() | layouts.plain(count=1),
    ],
    ids=["dense", "strided", "small and large"],
)
def test_digests_by_torch_take_no_more_scratch_than_one_buffer(tensors):
    pool = BufferPool(16 << 20, 5)
    with passing_tensors_on("staged"):
        memory = memory_of(tensors())
    with pool.borrow(pinned=True):  # This buffer and the weights are kept, and are no scratch.
        sum64_by_torch(np.zeros(1, np.uint8))
    lengths = memory.manifest.blocks.length
    # On this thread, which is the one that the profiler watches.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        for batch in batches(lengths, pool.slot_bytes):
            blocks = np.arange(len(lengths))[batch]
            with open_window(memory, blocks, pool, reach_devices=True) as window:
                window.digests("sum64")
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    assert pool.slot_bytes // 2 < np.cumsum([e.nbytes() for e in events]).max() <= pool.slot_bytes
