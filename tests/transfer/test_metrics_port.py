"""A client's metrics port: who has it, who may ask, and when it is ready."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import pytest
import torch

import weightwire as ww
from tests.support.certificates import Authority
from tests.support.commands import COMMAND, assert_one_sentence, run
from tests.support.files import write_checkpoint
from tests.support.metrics import scrape
from tests.support.rules import look_often, replace
from tests.support.waiting import eventually, free_port
from tests.support.web import get
from weightwire.transfer.metrics_port import ROUTES


@pytest.fixture
def port():
    """The one after it is free too."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", (port := free_port()) + 1)):
            return port


@pytest.fixture
def address(port):
    return f"127.0.0.1:{port}"


def status_of(address, path, token=None):
    try:
        return get(address, path, token).status
    except ConnectionError:
        return None


def test_only_the_probes_answer_without_a_current_token(
    connect, port, address, tmp_path, monkeypatch
):
    look_often(monkeypatch)
    replace(own := tmp_path / "own", "own")
    replace(scraper := tmp_path / "scraper", "scraper")
    connect(metrics_port=port, token_file=own, metrics_token_file=scraper)
    assert {path for path, route in ROUTES.items() if route.is_open} == {"/healthz", "/readyz"}
    for path, route in ROUTES.items():
        for token in (None, "", "wrong", "own\tscraper"):
            assert (status_of(address, path, token) == 401) != route.is_open
    for file in (own, scraper):
        assert scrape(address, file.name)("build_info", role="client") == 1
        replace(file, f"new {file.name}")
        eventually(lambda file=file: status_of(address, "/metrics", file.name) == 401)
        assert status_of(address, "/metrics", f"new {file.name}") == 200


def test_a_scrapers_token_alone_closes_the_port_too(connect, port, address, tmp_path):
    replace(tmp_path / "scraper", "scraper")
    connect(metrics_port=port, metrics_token_file=tmp_path / "scraper")
    assert [status_of(address, "/metrics", t) for t in (None, "", "scraper")] == [401, 401, 200]


def test_with_no_token_it_stays_on_loopback(connect, port, address, monkeypatch, caplog):
    with pytest.raises(ww.InvalidInput, match=r"metrics port would listen on 0\.0\.0\.0 with no"):
        connect(metrics_port=port, host="0.0.0.0")
    monkeypatch.setenv("WEIGHTWIRE_METRICS_PORT", str(port))
    connect(host="0.0.0.0").close()
    assert "Not serving metrics. The metrics port would listen" in caplog.text
    connect()
    assert status_of(address, "/metrics") == 200
    assert get(address, "/metrics", headers={"Host": "example.test"}).status == 403


def test_with_tls_it_speaks_nothing_else(connect, port, address, tmp_path):
    authority = Authority(tmp_path)
    with pytest.raises(ww.InvalidInput, match="no certificate to serve with"):
        connect(metrics_port=port, tls_ca=authority.path)
    connect(metrics_port=port, token="secret", **authority.settings(mutual=True))
    context = authority.client_context()
    assert scrape(address, "secret", context=context)("holdings") >= 0
    assert get(address, "/metrics", context=context).status == 401
    assert get(address, "/healthz", context=context).status == 200
    assert status_of(address, "/metrics", "secret") is None


def test_the_clients_of_a_process_share_one_port_until_the_last_closes(connect, port, address):
    asked = {"metrics_port": f"{port}-{port + 1}"}
    first, twin, other = (connect(token=token, **asked) for token in ("a", "a", "b"))
    assert status_of(f"127.0.0.1:{port + 1}", "/healthz") is None
    for client, statuses in ((first, [200, 401]), (twin, [401, 200]), (other, [None, None])):
        client.close()
        assert [status_of(address, "/metrics", token) for token in "ab"] == statuses


def test_ranks_take_the_ports_of_a_range_and_one_too_many_works_on(
    spawn, server, connect, port, model, monkeypatch, caplog
):
    ports = f"{port}-{port + 1}"
    ranks = [spawn(server, metrics_port=ports) for _ in range(2)]
    ranks[1].call("publish", model, "plain", count=1, size=10)
    assert [status_of(f"127.0.0.1:{port + n}", "/readyz") for n in range(2)] == [503, 200]
    with pytest.raises(ww.InvalidInput, match=f"port {ports} .*change the `metrics_port` setting"):
        connect(metrics_port=ports)

    monkeypatch.setenv("WEIGHTWIRE_METRICS_PORT", ports)
    (client := connect()).pull(model, "1")
    assert caplog.text.count("Not serving metrics") == 1
    ranks[0].process.kill()
    ranks[0].process.wait()
    client.versions(model)
    assert status_of(f"127.0.0.1:{port}", "/readyz") == 200


FORKING = """
import os, sys
from pathlib import Path
import weightwire as ww

client = ww.connect()
client.publish(sys.argv[1], "1", Path(sys.argv[2]))
assert "prometheus_client" not in sys.modules  # It would choose its mode before an engine has.
if os.fork() == 0:
    client.close()
    ww.connect()
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
os.wait()
"""


def test_a_forked_child_counts_from_zero_on_a_port_of_its_own(server, port, model, tmp_path):
    (files := tmp_path / "files").mkdir()
    (files / "a").write_text("text")
    (engines := tmp_path / "engine").mkdir()
    env = {"WEIGHTWIRE_SERVER": server, "WEIGHTWIRE_METRICS_PORT": f"{port}-{port + 1}"}
    env |= {"PROMETHEUS_MULTIPROC_DIR": str(engines), **os.environ}
    command, pipe = [sys.executable, "-c", FORKING, model, files], subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe) as process:
        assert process.stdout.readline() == b"\n"
        parent, child = (scrape(f"127.0.0.1:{port + n}") for n in range(2))
    assert (parent("operations_total"), parent("holdings")) == (1, 1)
    assert (child("operations_total"), child("holdings")) == (0, 0)
    assert (process.returncode, os.listdir(engines)) == (0, [])


def test_a_seed_is_healthy_while_it_loads_and_ready_once_it_holds_all(
    server, port, address, hub, tmp_path
):
    uris = [hub.put(write_checkpoint(tmp_path / n, {n: torch.ones(1000)})) for n in "ab"]
    second = (tmp_path / "b/model.safetensors").read_bytes()
    arrived, may_go_on = threading.Event(), threading.Event()

    def hold_up(request):
        if hub.front.blobs[request.path.split("/")[1]] == second:
            arrived.set()
            may_go_on.wait(60)

    hub.front.fault = hold_up
    env = os.environ | hub.env(tmp_path / "hub") | {"WEIGHTWIRE_METRICS_PORT": str(port)}
    env |= {"WEIGHTWIRE_SERVER": server, "WEIGHTWIRE_CACHE_DIR": str(tmp_path / "cache")}
    with ExitStack() as stack:
        seed = stack.enter_context(subprocess.Popen([*COMMAND, "seed", *uris], env=env))
        stack.callback(seed.terminate)
        stack.callback(may_go_on.set)
        eventually(lambda: arrived.is_set() and scrape(address)("holdings") == 2, 60)
        assert (status_of(address, "/healthz"), status_of(address, "/readyz")) == (200, 503)
        may_go_on.set()
        eventually(lambda: status_of(address, "/readyz") == 200)
        page = scrape(address)
    assert (page("holdings"), page("operations_total", operation="seed", outcome="ok")) == (4, 2)
    assert page("received_bytes_total", transport="storage") == 2 * len(second)
    assert seed.returncode == 0


def test_a_seed_that_cannot_have_its_port_says_so_at_once(port, tmp_path):
    with socket.create_server(("127.0.0.1", port)):
        result = run("seed", tmp_path, WEIGHTWIRE_METRICS_PORT=str(port))
    assert_one_sentence(result, "change the `metrics_port` setting")
