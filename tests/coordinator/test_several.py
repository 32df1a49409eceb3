"""A `server` setting that lists several coordinators."""

import socket

import pytest
import torch

import weightwire as ww
from tests.support.layouts import assert_same_bytes
from tests.support.waiting import free_port

WEIGHTS = {"w": torch.arange(1000)}


def in_use(client):
    directory = client._node.directory
    return str(directory._servers[directory._in_use])


def test_a_client_moves_to_the_other_and_stays(tmp_path, connect):
    store = f"sqlite://{tmp_path}/db"
    with ww.serve(store=store) as one, ww.serve(store=store) as two:
        both = {one.address: one, two.address: two}
        client = connect(list(both))
        client.publish("m", "1", WEIGHTS)
        both.pop(in_use(client)).close()
        assert_same_bytes(client.pull("m", "1", timeout=0).tensors, WEIGHTS)
        assert [in_use(client)] == list(both)


def test_one_that_hangs_is_passed_over(server, model, connect):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hung = f"127.0.0.1:{silent.getsockname()[1]}"
        client = connect(f"{hung}, {server}", stall_timeout=1)
        directory = client._node.directory
        directory._in_use = list(map(str, directory._servers)).index(hung)
        assert directory.list(model, None) == []
        assert in_use(client) == server


def test_clients_spread_over_them(connect):
    assert {in_use(connect("127.0.0.1:1,127.0.0.1:2")) for _ in range(40)} == {
        "127.0.0.1:1",
        "127.0.0.1:2",
    }


def test_the_error_names_them_all(connect):
    servers = f"127.0.0.1:{free_port()},127.0.0.1:{free_port()}"
    with pytest.raises(ww.Unavailable, match=f"cannot be reached.*{servers}"):
        connect(servers, timeout=0.1).versions("m")


def test_nobody_is_told_that_none_answers_before_all_were_asked(connect, monkeypatch, caplog):
    monkeypatch.setattr("weightwire.protocol.link._WARN_AFTER_SECONDS", 0)
    with ww.serve() as coordinator:
        client = connect([f"127.0.0.1:{free_port()}", coordinator.address])
        directory = client._node.directory
        directory._in_use = 1 - list(map(str, directory._servers)).index(coordinator.address)
        assert client.versions("m") == []
    assert "cannot be reached" not in caplog.text
