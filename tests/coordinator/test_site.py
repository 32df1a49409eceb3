"""The coordinator's HTTP port: probes, metrics, TLS, and who may ask. See also test_routes.py."""

import os
import socket
import threading
from functools import partial
from http.client import HTTPException
from unittest.mock import Mock

import pytest

import weightwire as ww
from tests.support.certificates import Authority
from tests.support.waiting import eventually, free_port
from tests.support.web import get
from weightwire.coordinator.web import probes

HTTP = "127.0.0.1:0"
FOREIGN = {"Host": "example.test"}


def test_there_is_no_port_unless_asked():
    with ww.serve() as coordinator:
        assert coordinator.http_address is None


def test_a_scrapers_token_opens_only_the_metrics(tmp_path):
    (scraper := tmp_path / "scraper").write_text("scraper\n")
    with ww.serve(http=HTTP, token="secret", metrics_token_file=scraper) as coordinator:
        address = coordinator.http_address
        opened = {p for p in coordinator._site.routes if get(address, p, "scraper").status != 401}
        assert opened == {"/healthz", "/readyz", "/metrics"}
        assert b"# TYPE weightwire_" in get(address, "/metrics", "scraper").body


@pytest.mark.parametrize("insecure", [False, True])
def test_without_a_token_other_sites_cannot_read_it(insecure):
    with ww.serve(http=HTTP, insecure=insecure) as coordinator:
        address = coordinator.http_address
        for path, route in coordinator._site.routes.items():
            own = get(address, path, headers={"Origin": "http://example.test"})
            assert (own.status, own.headers["Access-Control-Allow-Origin"]) == (200, None)
            assert get(address, path, headers=FOREIGN).status == (200 if route.is_open else 403)


def test_with_a_token_it_has_any_name_and_without_one_no_other_address():
    with ww.serve(http=HTTP, token="secret") as coordinator:
        assert get(coordinator.http_address, "/", "secret", headers=FOREIGN).status == 200
    with pytest.raises(ww.InvalidInput, match=r"The page would listen on 0\.0\.0\.0 with no token"):
        ww.serve(http="0.0.0.0:0")


def test_with_a_certificate_it_speaks_only_tls_and_asks_probes_for_none(tmp_path):
    authority = Authority(tmp_path)
    with ww.serve(http=HTTP, token="secret", **authority.settings(mutual=True)) as coordinator:
        ask = partial(get, coordinator.http_address, context=authority.client_context())
        assert [ask("/readyz").status, ask("/").status] == [200, 401]
        assert b"<title>weightwire</title>" in ask("/", "secret").body
        with pytest.raises((OSError, HTTPException)):
            get(coordinator.http_address, "/", "secret")


def test_viewers_share_one_look_at_the_directory(monkeypatch):
    monkeypatch.setattr("weightwire.coordinator.web.state._MIN_REST_SECONDS", 1000)
    with ww.serve(http=HTTP) as coordinator:
        monkeypatch.setattr(directory := coordinator._directory, "list", Mock(wraps=directory.list))
        assert {get(coordinator.http_address, "/state.json").status for _ in range(5)} == {200}
        assert directory.list.call_count == 1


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
