"""Any box of any tensor, from a local file and through cells, against plain indexing."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.files import some_bytes
from weightwire.errors import Unavailable
from weightwire.layout.columns import ints
from weightwire.layout.slices import Slices
from weightwire.memory.buffers import BufferPool, NoFreeBuffer
from weightwire.storage.disk.direct import DirectReads
from weightwire.storage.disk.folder import FolderPlace
from weightwire.storage.reading.cells import Cells
from weightwire.storage.reading.origin import Origin
from weightwire.storage.retrier import Retrier

RETRIER = Retrier(5, 5)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_random_slices_equal_plain_indexing(tmp_path, seed, remote):
    rng, whole = random.Random(seed), {}
    for number in range(12):
        shape = [rng.choice([1, 3, 17, 64, 130]) for _ in range(3)]
        dtype = np.dtype(rng.choice(["u1", "i2", "i4", "i8"]))
        data = some_bytes(int(np.prod(shape)) * dtype.itemsize, number)
        whole[f"t{number}"] = np.frombuffer(data, dtype).reshape(shape)
    for name, names in (("a", list(whole)[:5]), ("b", list(whole)[5:])):
        save_file({n: whole[n] for n in names}, tmp_path / f"{name}.safetensors")
    place = FolderPlace(tmp_path)
    place.remote = remote
    stored, cells = Origin(place, RETRIER).open(), Cells(BufferPool(1 << 20, 0), 5)

    columns, expected = [], []
    for row in sorted(rng.choices(range(len(whole)), k=40)):
        tensor = whole[stored.manifest.names[row]]
        low = [rng.choice([0, rng.randrange(n)]) for n in tensor.shape]
        shape = [
            rng.choice([n - a, rng.randint(1, n - a)])
            for a, n in zip(low, tensor.shape, strict=True)
        ]
        flat = tensor[tuple(slice(a, a + n) for a, n in zip(low, shape, strict=True))].reshape(-1)
        start = rng.choice([0, rng.randrange(len(flat))])
        length = min(len(flat) - start, 60_000)
        columns.append((row, low, shape, start, length))
        expected.append(flat[start : start + length].tobytes())
    slices, lengths = Slices(*map(ints, zip(*columns, strict=True))), ints(list(map(len, expected)))
    into = np.zeros(lengths.sum(), dtype=np.uint8)
    runs = np.column_stack((into.ctypes.data + np.cumsum(lengths) - lengths, lengths))
    parts = [slice(start, min(start + 7, 40)) for start in range(0, 40, 7)]
    stored.read(slices, runs, parts, RETRIER, cells, keep_all=seed % 2 == 1)
    assert into.tobytes() == b"".join(expected)


def test_a_cold_file_is_read_round_the_page_cache_and_a_warm_one_is_not(tmp_path):
    (tmp_path / "file").write_bytes(data := some_bytes(3_000_001))
    rng = random.Random(0)
    for cold in (False, True, True, True):
        start, end = rng.randrange(5000), len(data) - rng.choice([0, 777])
        with open(tmp_path / "file", "rb", buffering=0) as file, ExitStack() as stack:
            os.fsync(fd := file.fileno())
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED) if cold else file.read()
            reads = DirectReads(BufferPool(1 << 20, 0))
            if not cold:
                assert reads.open(stack, fd, start, end) is None
                continue
            stream, into = reads.stream(stack, fd, start, end), np.zeros(end - start, np.uint8)
            edges = ints([0, *sorted(rng.sample(range(1, len(into)), 9)), len(into)])
            runs = np.column_stack((into.ctypes.data + edges[:-1], np.diff(edges)))
            stream(runs[:4]), stream(runs[4:])
        assert into.tobytes() == data[start:end]


def test_a_cell_is_loaded_once_for_all_and_again_after_a_failure():
    cells, loads, together = Cells(BufferPool(4 << 20, 0), 5), [], threading.Barrier(8)

    def load(address):
        loads.append(address)
        if len(loads) == 1:
            raise Unavailable("the first fails")

    def use(_):
        together.wait(20)
        try:
            with cells.holding("key", 0, 100, load, RETRIER) as address:
                return address
        except Unavailable:
            return None

    with cells.in_use(), ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(use, range(8)), key=bool) == [None] + [loads[1]] * 7
    assert len(loads) == 2


def test_cells_and_portions_share_a_pools_bytes():
    pool, loads = BufferPool(4 << 20, 0), []
    cells = Cells(pool, 5)

    def portions():
        with ExitStack() as stack, pytest.raises(NoFreeBuffer):
            taken.clear()
            while True:
                taken.add(stack.enter_context(pool.borrow(False, 256 << 10)).address)
        assert np.diff(sorted(taken)).min() >= 256 << 10
        return len(taken)

    taken = set()
    with cells.in_use(), cells.holding("pinned", 0, 1 << 20, loads.append, RETRIER):
        for key in ("a", "b", "b", "a", "pinned"):
            with cells.holding(key, 0, 1 << 20, loads.append, RETRIER):
                pass
        assert (len(loads), portions()) == (4, 8)
    assert portions() == 16


def test_a_head_waits_for_one_that_follows_it_and_for_no_other():
    size, loads = 128 << 10, []
    cells = Cells(BufferPool(4 << 20, 0), 60)

    def take(head, numbers):
        """Returns how many it got before it had to wait."""
        for count, number in enumerate(numbers):
            span = number * size, (number + 1) * size
            with cells.turn(head, *span, overlaps=False) as is_due:
                if not is_due:
                    return count
                with cells.holding("files", *span, lambda _, n=number: loads.append(n), RETRIER):
                    pass
        return len(numbers)

    with cells.in_use(), cells.joined_by("a", "files") as leader:
        with cells.joined_by("b", "files") as follower:
            take(follower, [0])
            done = 0
            while done < 100:
                lead = take(leader, range(done, 100))
                assert 0 < lead < 16
                assert take(follower, range(done, done + lead)) == lead
                done += lead
            assert loads == list(range(100))
        with cells.joined_by("late", "files") as late, cells.joined_by("far", "files") as far:
            take(late, [0]), take(far, [900])
            assert take(leader, range(100, 140)) == take(far, range(901, 941)) == 40
