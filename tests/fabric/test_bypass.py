"""When one reader tries going round its relay. Whole swarms are in `test_schedule.py`."""

import pytest

from weightwire.fabric.bypass import COMPLETE, Bypass, Trial
from weightwire.fabric.swarm import FEEDS
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.protocol.peer_pb2 import Mark, Progress


def trial_after(seconds, relays_front, sources_front, receiving):
    bypass = Bypass()
    line = [
        Mark(holder_id="relay", front_bytes=relays_front),
        Mark(holder_id="source", front_bytes=sources_front),
    ]
    for tick in range(round(seconds * 10) + 1):
        bypass.heard("relay", Progress(line=line, receiving=receiving), 0, tick / 10)
        bypass.consider({"relay": FEEDS}, relays_front, lambda _: True, tick / 10)
    return bypass.trial


# A front of 0 does not mean that it has yet to start: its first piece may be the last to arrive.
@pytest.mark.parametrize("front", [0, BLOCK_BYTES])
@pytest.mark.parametrize("receiving", [False, True])
def test_a_relay_that_stands_still_is_tried_only_if_its_source_is_ahead(front, receiving):
    assert trial_after(0.1, front, COMPLETE, receiving) is None
    for ahead in (COMPLETE, front + BLOCK_BYTES):
        assert trial_after(1, front, ahead, receiving) == Trial("relay", "source")
    assert trial_after(10, front, front, receiving) is None
