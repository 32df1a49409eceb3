import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import strategies  # noqa: F401  It seeds Hypothesis.
from weightwire.memory import syscalls
from weightwire.protocol.peer_pb2 import Reply
from weightwire.transport.channel import Channel, LinkError


@pytest.fixture
def ends():
    a, b = socket.socketpair()
    with closing(Channel(a, 0.3)) as a, closing(Channel(b, 0.3)) as b:
        yield a, b


def runs_over(array, length):
    starts = np.arange(0, len(array), length)
    return np.column_stack((array.ctypes.data + starts, np.minimum(length, len(array) - starts)))


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(1, 9)), min_size=1), st.integers(0, 99))
def test_skipping_leaves_the_later_bytes(runs, count):
    def addresses(pairs):
        return [at for start, length in pairs for at in range(start, start + length)]

    assert addresses(syscalls.skip(np.array(runs), count).tolist()) == addresses(runs)[count:]


def test_more_runs_than_one_call_takes_arrive_in_order(ends):
    sent = np.random.default_rng(0).integers(256, size=3_000_000, dtype=np.uint8)
    received = np.zeros_like(sent)
    with ThreadPoolExecutor() as pool:
        pool.submit(ends[0].send, Reply(intact=True), runs_over(sent, 701))
        assert ends[1].receive(Reply, 100).intact
        ends[1].receive_into(runs_over(received, 997))
    assert np.array_equal(sent, received)


def test_a_trickle_counts_as_silence(ends):
    def trickle():
        with suppress(LinkError):
            for _ in range(500):
                ends[0].send_bytes(b"x")
                time.sleep(0.02)

    with ThreadPoolExecutor() as pool:
        pool.submit(trickle)
        with pytest.raises(LinkError, match="silent"):
            ends[1].receive_bytes(500)
        ends[1].abort()


def test_a_reader_that_stops_reading_does_not_hold_the_sender(ends):
    with pytest.raises(LinkError, match="silent"):
        ends[0].send_bytes(bytes(20_000_000))


@pytest.mark.parametrize(
    ("data", "message"), [(b"\xff" * 4, "over the limit"), (b"\1\0\0\0\xff", "cannot be read")]
)
def test_bad_frames_are_link_errors(ends, data, message):
    ends[0].send_bytes(data)
    with pytest.raises(LinkError, match=message):
        ends[1].receive(Reply, 1000)
