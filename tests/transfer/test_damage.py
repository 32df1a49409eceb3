"""Bits that flip on the way between a reader and its only source."""

import numpy as np
import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.dialling import address_of, forward_to, relist

pytestmark = pytest.mark.own_transport
WEIGHTS = layouts.noise((200, 100), torch.int32)


@pytest.fixture
def reader_behind(connect, front):
    """Makes a reader of `WEIGHTS`, whose bytes pass through `change` both ways."""
    with ww.serve() as coordinator:

        def make(change):
            holder, reader = (connect(coordinator.address, transport="tcp") for _ in range(2))
            holding = holder.publish("m", "1", {"w": WEIGHTS})
            relay = front(forward_to(address_of(holder), change=change))
            relist(coordinator, holding, address=relay.address)
            return reader

        yield make


def test_a_request_whose_offset_is_damaged_brings_no_other_slice(reader_behind):
    def move_the_slice(data):
        if asked in data and not damaged:
            damaged.append(data)
            return data.replace(asked, moved)
        return data

    asked, moved = (np.array([0, 0, at, 200, 10], "<u2").tobytes() for at in (20, 21))
    into, damaged = torch.zeros(200, 10, dtype=torch.int32), []
    reader_behind(move_the_slice).pull("m", "1", {"w": ww.Shard(into, (0, 20), WEIGHTS.shape)})
    assert damaged and torch.equal(into, WEIGHTS[:, 20:30])


@pytest.mark.parametrize("times", [2, 3])
def test_damaged_tensors_are_read_again_but_not_for_ever(reader_behind, times):
    def flip(data):
        if (at := data.find(first)) < 0 or len(damaged) == times:
            return data
        damaged.append(at)
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    first, damaged = WEIGHTS[0, :4].numpy().tobytes(), []
    reader = reader_behind(flip)
    if times == 2:
        assert torch.equal(reader.pull("m", "1").tensors["w"], WEIGHTS)
    else:
        with pytest.raises(ww.TransferFailed, match=r"3 attempts.*failed their check"):
            reader.pull("m", "1")
    assert len(damaged) == times
