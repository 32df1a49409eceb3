"""Windows on a device that is reached by address. Here `memmove` stands in for its driver."""

import ctypes

import numpy as np
import pytest

from tests.support import layouts
from tests.support.devices import passing_tensors_on
from weightwire.memory import device, device_digests
from weightwire.memory.buffers import BufferPool
from weightwire.memory.digests import digest_runs
from weightwire.memory.tensors import memory_of
from weightwire.memory.window import digest_blocks, open_window


@pytest.fixture
def copies(monkeypatch):
    """The number of runs in each call of the driver."""
    calls = []

    def copy_runs(_, *columns):
        calls.append(len(columns[0]))
        for run in np.column_stack(columns).tolist():
            ctypes.memmove(*run)

    monkeypatch.setattr(device, "copies_runs", lambda _: True)
    monkeypatch.setattr(device, "copy_runs", copy_runs)
    monkeypatch.setattr(device_digests, "has_kernel", lambda _: True)
    monkeypatch.setattr(device_digests, "digest_in_place", lambda _, *given: digest_runs(*given))
    return calls


@pytest.mark.parametrize("seed", range(3))
def test_any_blocks_pass_through_windows_with_one_call_of_the_driver(copies, seed):
    theirs = layouts.oddities() | layouts.strided_values() | layouts.experts()
    ours = layouts.blank_like(theirs) | layouts.views()[0]
    pool = BufferPool(128 << 20, 5)
    expected = digest_blocks(memory_of(theirs), "sum64", pool)
    with passing_tensors_on("staged"):
        source, target = memory_of(theirs), memory_of(ours)
    chosen = np.random.default_rng(seed).random(len(expected)) < 0.7
    for blocks in (np.flatnonzero(chosen), np.flatnonzero(~chosen)):
        with open_window(source, blocks, pool) as out, open_window(target, blocks, pool) as into:
            out.gather()
            ctypes.memmove(into.buffer.address, out.buffer.address, pool.slot_bytes)
            into.scatter()
            assert into.digests("sum64").tolist() == expected[blocks].tolist()
    layouts.assert_same_bytes(ours, theirs)
    assert len(copies) == 4


def test_a_tensors_consecutive_blocks_are_one_copy(copies):
    with passing_tensors_on("staged"):
        memory = memory_of(layouts.plain(count=3))
    with open_window(memory, slice(0, 12), BufferPool(128 << 20, 5)) as window:
        window.gather()
    assert copies == [3]
