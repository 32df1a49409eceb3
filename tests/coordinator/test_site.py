"""The coordinator's HTTP port: probes, metrics, and who may ask."""

import os
import socket
import threading

import pytest

import weightwire as ww
from tests.support.waiting import eventually, free_port
from tests.support.web import basic, get
from weightwire.coordinator.web import probes

HTTP = "127.0.0.1:0"


def test_there_is_no_port_unless_asked():
    with ww.serve() as coordinator:
        assert coordinator.http_address is None


def test_every_route_but_the_probes_needs_a_token(tmp_path):
    (scraper := tmp_path / "scraper").write_text("scraper\n")
    with ww.serve(http=HTTP, token="secret", metrics_token_file=scraper) as coordinator:
        address, routes = coordinator.http_address, coordinator._site.routes
        assert {path for path, route in routes.items() if route.is_open} == {"/healthz", "/readyz"}
        for path, route in routes.items():
            assert get(address, path, "secret").status == 200
            assert get(address, path, headers=basic("secret")).status == 200
            for token in (None, "", "wrong"):
                assert get(address, path, token).status == (200 if route.is_open else 401)
            opens = route.is_open or path == "/metrics"
            assert get(address, path, "scraper").status == (200 if opens else 401)
        assert b"# TYPE weightwire_" in get(address, "/metrics", "scraper").body


def test_without_a_token_other_sites_cannot_read_it():
    foreign = {"Host": "example.test"}
    with ww.serve(http=HTTP) as coordinator:
        assert get(coordinator.http_address, "/metrics").status == 200
        assert get(coordinator.http_address, "/metrics", headers=foreign).status == 403
    with ww.serve(http=HTTP, token="secret") as coordinator:
        assert get(coordinator.http_address, "/metrics", "secret", headers=foreign).status == 200
    with pytest.raises(ww.InvalidInput, match=r"The page would listen on 0\.0\.0\.0 with no token"):
        ww.serve(http="0.0.0.0:0")


def test_readiness_follows_the_store_and_health_does_not(monkeypatch):
    monkeypatch.setattr(probes, "_FRESH_SECONDS", 0)
    with ww.serve(http=HTTP) as coordinator:
        assert get(coordinator.http_address, "/readyz")[::2] == (200, b"ok\n")
        coordinator._store.close()
        assert get(coordinator.http_address, "/readyz")[::2] == (503, b"not ready\n")
        assert get(coordinator.http_address, "/healthz")[::2] == (200, b"ok\n")


@pytest.mark.parametrize("fault", ["listen", "http", "same", "store", "metrics_token_file"])
def test_a_failed_start_leaves_nothing_open(tmp_path, fault):
    good = {name: f"127.0.0.1:{free_port()}" for name in ("listen", "http")}
    good["store"] = f"sqlite://{tmp_path}/store"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        bad = {
            "listen": {"listen": f"127.0.0.1:{taken.getsockname()[1]}"},
            "http": {"http": f"127.0.0.1:{taken.getsockname()[1]}"},
            "same": {"http": good["listen"]},
            "store": {"store": f"sqlite://{tmp_path}/no/such"},
            "metrics_token_file": {"metrics_token_file": tmp_path / "absent"},
        }[fault]
        threads = set(threading.enumerate())
        with pytest.raises(ww.InvalidInput) as kept:  # Its frames keep all that was not closed.
            ww.serve(**good | bad)
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert not os.path.exists(tmp_path / "store-wal"), kept
    with ww.serve(**good) as coordinator:
        assert coordinator.http_address == good["http"]
