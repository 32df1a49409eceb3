import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import strategies  # noqa: F401  It seeds Hypothesis.
from tests.support.certificates import NAME, Authority
from weightwire.memory import syscalls
from weightwire.protocol import certificates
from weightwire.protocol.peer_pb2 import Reply
from weightwire.settings import Settings
from weightwire.transport.channel import Channel, LinkError, frame
from weightwire.transport.tls import TlsChannel


@pytest.fixture(params=["plain", "tls"])
def ends(request, tmp_path):
    a, b = socket.socketpair()
    if request.param == "tls":
        files = certificates.current(Settings.gather(Authority(tmp_path).settings(mutual=True)))
        a, b = TlsChannel(a, 20, files.serving(), None), TlsChannel(b, 20, files.dialling, NAME)
    else:
        a, b = Channel(a, 20), Channel(b, 20)
    with closing(a), closing(b):
        with ThreadPoolExecutor() as pool:
            pool.submit(a.send_bytes, b"!")
            assert b.receive_bytes(1) == b"!"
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
        ends[1].set_patience(0.3)
        with pytest.raises(LinkError, match="silent"):
            ends[1].receive_bytes(500)
        ends[1].abort()


def test_a_reader_that_stops_reading_does_not_hold_the_sender(ends):
    ends[0].set_patience(0.3)
    with pytest.raises(LinkError, match="silent"):
        ends[0].send_bytes(bytes(20_000_000))


def test_a_message_that_came_with_the_one_before_is_news(ends):
    ends[0].send_bytes(b"a")
    ends[0].send_bytes(b"bc")
    for expected in (b"a", b"b", b"c"):
        assert ends[1].has_news()
        assert ends[1].receive_bytes(1) == expected
    assert not ends[1].has_news()


def test_an_abort_ends_a_read_and_nothing_is_written_afterwards(ends):
    sent, received = np.ones(200_000, np.uint8), np.zeros(400_000, np.uint8)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(ends[1].receive_into, runs_over(received, 100_000))
        ends[0].send_runs(runs_over(sent, 50_000))
        ends[1].abort()
        with pytest.raises(LinkError, match="closed"):
            reading.result()
    with pytest.raises(LinkError):
        ends[0].send_runs(runs_over(sent, 50_000))
    assert not received[200_000:].any()


@pytest.mark.parametrize("ends", ["tls"], indirect=True)
def test_a_record_that_was_changed_on_the_way_is_never_written(ends):
    ends[0].send_bytes(b"\1" * 1000)
    record = bytearray(ends[1].socket.recv(2000))
    record[500] ^= 1
    ends[0].socket.sendall(record)
    received = np.zeros(1000, np.uint8)
    with pytest.raises(LinkError, match="TLS failed"):
        ends[1].receive_into(runs_over(received, 1000))
    assert not received.any()


@pytest.mark.parametrize("is_sandboxed", [False, True])
def test_memory_that_has_gone_is_an_error_and_no_crash(ends, tmp_path, monkeypatch, is_sandboxed):
    monkeypatch.setattr(syscalls, "CAN_READ_PROCESSES", not is_sandboxed)
    (path := tmp_path / "file").write_bytes(bytes(range(250)) * 200)
    runs = runs_over(mapped := np.memmap(path, np.uint8, "r"), 999)
    ends[0].send_runs(runs)
    assert ends[1].receive_bytes(len(mapped)) == path.read_bytes()
    path.write_bytes(b"")
    with pytest.raises(LinkError, match="Bad address"):
        ends[0].send_runs(runs)


@pytest.mark.parametrize(
    ("data", "message"), [(b"\xff" * 4, "over the limit"), (frame(b"\xff"), "cannot be read")]
)
def test_bad_frames_are_link_errors(ends, data, message):
    ends[0].send_bytes(data)
    with pytest.raises(LinkError, match=message):
        ends[1].receive(Reply, 1000)


def test_a_message_with_any_bit_flipped_is_refused(ends):
    whole = frame(Reply(manifest=b"anything").SerializeToString())
    for bit in range(32, 8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        ends[0].send_bytes(bytes(damaged))
        with pytest.raises(LinkError, match="damaged"):
            ends[1].receive(Reply, 1000)
