import struct

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from weightwire.layout import patch_codec
from weightwire.layout.columns import ints
from weightwire.layout.dtypes import CODE_OF
from weightwire.layout.manifest import Manifest
from weightwire.layout.recutting import recut
from weightwire.layout.slices import Slices
from weightwire.memory import gil
from weightwire.memory.host import allocate
from weightwire.memory.patches import apply_patches, diff_runs

QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)
SHARES = st.sampled_from([0, 0.0005, 0.01, 0.08, 0.3, 1])


def changed(words, share, random):
    """By a little, or to any value at all."""
    new, at = words.copy(), np.flatnonzero(random.random(words.size) < share)
    small = random.integers(-3, 4, len(at)).astype(words.dtype)
    large = np.frombuffer(random.bytes(len(at) * words.itemsize), words.dtype)
    new.reshape(-1)[at] += np.where(random.random(len(at)) < random.choice([0, 0.2]), large, small)
    return new


def runs_of(*arrays):
    return ints([(each.ctypes.data, each.nbytes) for each in arrays])


def patch_between(old, new):
    return diff_runs(runs_of(old), runs_of(new), ints([old.itemsize]), densest=1)[0]


def applied(patch, words):
    return apply_patches([patch], runs_of(words), ints([words.itemsize]))[0]


@pytest.mark.parametrize(("in_one_call", "busy"), [(True, False), (False, True)])
@QUICK
@given(
    runs=st.lists(
        st.tuples(st.sampled_from([1, 2, 4, 8]), st.integers(1, 5000), SHARES, st.integers(0, 70)),
        min_size=1,
        max_size=12,
    ),
    densest=st.sampled_from([0.05, 0.5, 1]),
    seed=st.integers(0, 99),
    unit=st.sampled_from([1, 8]),
)
def test_round_trip(in_one_call, busy, runs, densest, seed, unit):
    """The runs are of any alignment, and what lies between them differs too."""
    runs = [(word, count * unit, share, gap * unit) for word, count, share, gap in runs]
    random, table, end = np.random.default_rng(seed), [], 0
    for word, count, _, padding in runs:
        table.append((end + padding, word * count))
        end += padding + word * count
    old, new = (np.frombuffer(random.bytes(end), np.uint8).copy() for _ in range(2))
    expected, sparse = old.copy(), []
    for (start, length), (word, count, share, _) in zip(table, runs, strict=True):
        before = old[start : start + length].view(f"<u{word}")
        new[start : start + length] = (after := changed(before, share, random)).view(np.uint8)
        sparse.append(np.count_nonzero(before != after) <= densest * count)
        if sparse[-1]:
            expected[start : start + length] = new[start : start + length]
    words, first = ints([run[0] for run in runs]), old.copy()
    here, there = (ints(table) + ints([each.ctypes.data, 0]) for each in (old, new))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patch_codec, "_IN_ONE_CALL", in_one_call)
        patch.setattr(gil, "is_contended", lambda: busy)
        patches = diff_runs(here, there, words, densest)
        assert apply_patches(patches, here, words).tolist() == sparse
        assert np.array_equal(old, expected)
        apply_patches(patches, here, words, undo=True)
        assert np.array_equal(old, first)


@pytest.mark.parametrize("misalignment", [0, 1])
def test_nothing_between_the_runs_is_touched(misalignment):
    """The heap lies between these two, and so do pages that are not mapped."""
    lowest, highest = np.zeros(64, np.uint8), allocate(1 << 20)
    ends = [each[misalignment:][:40].view(np.uint16) for each in (lowest, highest)]
    for count in range(1, 50):
        assert apply_patches([framed(b"\3", b"\2")] * 2, runs_of(*ends), ints([2, 2])).all()
        assert [each[3] for each in ends] == [count, count]


@pytest.mark.parametrize(("share", "most"), [(0.01, 0.0085), (0.03, 0.02), (0.1, 0.055)])
def test_size(share, most):
    random = np.random.default_rng(0)
    old = np.frombuffer(random.bytes(512 << 10), np.uint16)
    moves = random.choice([-3, -2, -1, 1, 2, 3], len(old)) * (random.random(len(old)) < share)
    assert len(patch_between(old, old + moves.astype(np.uint16))) < most * old.nbytes
    assert patch_between(old, old.copy()) == b""


def framed(*planes):
    frames = [zstandard.compress(plane) if plane else b"" for plane in planes]
    return b"".join(struct.pack("<I", len(frame)) + frame for frame in frames)


def test_the_format_is_as_written():
    words = np.full(600, 0x1000, dtype=np.uint16)
    assert applied(framed(bytes([0, 254, 255, 3]), bytes([2, 1, 0]), bytes([0, 0, 2])), words)
    moved = {at: int(words[at]) - 0x1000 for at in np.flatnonzero(words != 0x1000)}
    assert moved == {0: 1, 255: -1, 514: 256}


@pytest.mark.parametrize(
    "patch",
    [
        framed(bytes([255, 255, 90]), b"\2"),  # One word past the end.
        framed(bytes([3, 255]), b"\2"),
        framed(bytes([3, 3]), b"\2"),
        framed(bytes([3, 3]), b"\2\2", b"\2"),
        framed(b"\3", b"\2", b"\2", b"\2"),
        framed(b"\3"),
        framed(b"", b"\2"),
        framed(bytes(1 << 26), bytes(1 << 26)),
        struct.pack("<I", 13)
        + b"\x28\xb5\x2f\xfd\xe0"
        + struct.pack("<Q", 1 << 60)
        + framed(b"\2"),
        struct.pack("<I", 2**32 - 1) + b"\0",
    ],
    ids=range(10),
)
def test_malformed_patches_write_nothing_and_spoil_no_other(patch):
    memory = np.zeros((3, 600), dtype=np.uint16)
    sound = framed(b"\3", b"\2")
    done = apply_patches([sound, patch, sound], runs_of(*memory), ints([2, 2, 2]))
    assert done.tolist() == [True, False, True]
    assert np.flatnonzero(memory).tolist() == [3, 1203]


@pytest.mark.parametrize("in_one_call", [True, False])
def test_damage_never_reaches_beyond_the_run(monkeypatch, in_one_call):
    monkeypatch.setattr(patch_codec, "_IN_ONE_CALL", in_one_call)
    random, old = np.random.default_rng(0), np.zeros(3000, dtype=np.uint16)
    patch, refused = patch_between(old, changed(old, 0.1, random)), 0
    for at in range(len(patch)):
        flipped = patch[:at] + bytes([patch[at] ^ 1 << at % 8]) + patch[at + 1 :]
        for damaged in (flipped, patch[:at]):
            memory = np.zeros((3, 3000), dtype=np.uint16)
            refused += (is_refused := not applied(damaged, memory[1]))
            assert not (memory if is_refused else memory[::2]).any()
    assert refused > len(patch)


@st.composite
def slices_of(draw, shape):
    offset = [draw(st.integers(0, size - 1)) for size in shape]
    box = [draw(st.integers(1, size - at)) for size, at in zip(shape, offset, strict=True)]
    start = draw(st.integers(0, (volume := int(np.prod(box))) - 1))
    return offset, box, start, draw(st.integers(1, volume - start))


@QUICK
@given(
    data=st.data(),
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    dtype=st.sampled_from(["uint8", "bfloat16", "float32", "int64", "complex128"]),
)
def test_recutting_gives_the_patch_that_the_slice_itself_would(data, shape, dtype):
    """The held slices overlap, as those of several steps do."""
    manifest = Manifest.of_whole(["other", "ours"], [0, CODE_OF[dtype]], [[5], shape])
    itemsize, random = int(manifest.itemsize[1]), np.random.default_rng(len(shape))
    numbers = np.arange(np.prod(shape)).reshape(shape)
    first = np.frombuffer(random.bytes(numbers.size * itemsize), f"<u{min(itemsize, 8)}")
    first = first.reshape(numbers.size, -1)

    def elements(offset, box, start, length):
        cut = tuple(slice(at, at + size) for at, size in zip(offset, box, strict=True))
        return numbers[cut].ravel()[start : start + length]

    def as_table(listed):
        return Slices(ints([1] * len(listed)), *map(ints, zip(*listed, strict=True)))

    held, wanted = (data.draw(st.lists(slices_of(shape), min_size=1, max_size=4)) for _ in range(2))
    now, patches = first.copy(), []
    for each in held:
        before = now[at := elements(*each)]
        now[at] = changed(before, 0.5, random)
        patches.append(patch_between(before, now[at]))
    made = recut(manifest, as_table(held), patches, as_table(wanted))
    assert made == [patch_between(first[elements(*each)], now[elements(*each)]) for each in wanted]
