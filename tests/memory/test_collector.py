import gc
import os

import pytest
import torch

from weightwire.memory.collector import collector_paused
from weightwire.memory.tensors import memory_of
from weightwire.storage.reading.safetensors import header_for, read_header


@pytest.fixture
def collections():
    """The generations that were collected."""
    seen = []
    gc.callbacks.append(note := lambda phase, info: phase == "stop" and seen.append(info))
    yield seen
    gc.callbacks.remove(note)


def test_many_tensors_set_off_hardly_any_collections(collections):
    tensors = {f"w{n}": torch.empty(2, 2) for n in range(5000)}
    header = header_for([(name, 0, [0]) for name in tensors], {})
    collections.clear()
    memory_of(tensors)
    read_header("it", len(header), lambda start, end: header[start:end])
    assert len(collections) < 8 and gc.isenabled()


def test_the_collector_is_left_as_it_was_even_after_a_failure():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_child_that_is_forked_during_a_pause_collects():
    with collector_paused():
        if not (child := os.fork()):
            os._exit(int(not gc.isenabled()))
    assert os.waitpid(child, 0)[1] == 0
