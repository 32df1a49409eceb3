import socket
import subprocess
import sys
import threading

import pytest

from tests.support.load import FULL_WORDS, Host, metrics_server, reply
from tests.support.waiting import eventually


@pytest.fixture
def engine():
    with metrics_server() as server:
        yield server


@pytest.fixture
def host(tmp_path, engine):
    return Host(tmp_path, metrics_url=engine.url)


@pytest.mark.parametrize(("tenths", "load"), [(1, 0.25), (6, 0.6)])
def test_load_is_the_larger_of_the_nic_and_the_engine(host, tenths, load):
    host.port("mlx5_0:1", 0)
    assert host.beat() == 0.25
    host.port("mlx5_0:1", tenths * FULL_WORDS // 10)
    assert host.beat() == load


def test_a_failing_engine_does_not_hide_the_nic(host, engine):
    engine.reply = reply("", "500 Internal Server Error")
    host.port("mlx5_0:1", 0)
    assert host.beat() is None
    host.port("mlx5_0:1", FULL_WORDS // 10)
    assert host.beat() == 0.1


def test_a_failing_nic_does_not_hide_the_engine(tmp_path, engine, caplog):
    host = Host(tmp_path, "not an address", engine.url)
    assert [host.beat(), host.beat()] == [0.25, 0.25]
    (warning,) = caplog.messages
    assert "the NIC" in warning


def test_a_lookup_that_hangs_hides_nothing_and_holds_one_thread(tmp_path, engine, monkeypatch):
    lookups, resume, look_up = [], threading.Event(), socket.getaddrinfo

    def hang(*arguments):
        lookups.append(arguments)
        resume.wait()
        return look_up(*arguments)

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    host = Host(tmp_path, metrics_url=engine.url, timeout=1)
    try:
        for beat, load in enumerate([None, 0.1, 0.1]):
            host.port("mlx5_0:1", beat * FULL_WORDS // 10)
            assert host.beat() == load
        assert len(lookups) == 1
    finally:
        resume.set()
    eventually(lambda: host.beat() == 0.25)


def test_a_process_out_of_threads_is_unknown_until_it_has_some(host, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert host.beat() is None
    assert host.beat() == 0.25


def test_a_call_right_after_another_repeats_its_figure(host, engine):
    host.port("mlx5_0:1", 0)
    host.beat()
    host.port("mlx5_0:1", FULL_WORDS // 2)
    assert host.beat() == 0.5
    host.port("mlx5_0:1", FULL_WORDS * 9 // 10)
    assert host.beat(after=0.002) == 0.5
    assert len(engine.requests) == 2
    assert host.beat(after=4.998) == pytest.approx(0.4)


def test_construction_opens_no_socket_and_no_url_needs_no_parser(engine):
    script = """
import sys
from weightwire.fabric.load import LoadSampler
events = []
sys.addaudithook(lambda event, _: events.append(event))
LoadSampler("127.0.0.1", sys.argv[1])
assert not [event for event in events if event.startswith(("socket.", "_thread."))]
assert LoadSampler("127.0.0.1", "").sample() is None
assert "prometheus_client" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, engine.url], check=True)
