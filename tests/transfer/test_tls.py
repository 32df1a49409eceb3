"""TLS from end to end. `--over tls` runs the other cases of this folder inside it too."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.certificates import NAME, Authority
from tests.support.dialling import FOREVER, address_of, forward_to, relist
from tests.support.layouts import assert_same_bytes, blank_like, untouched
from tests.support.waiting import after_first_piece, eventually, free_port, pause
from weightwire import rotating
from weightwire.addresses import parse_address, resolve
from weightwire.fabric import machine
from weightwire.integrations import modelexpress
from weightwire.protocol import link, tls
from weightwire.settings import Settings

WEIGHTS = {"w": layouts.noise((300, 500)), "b": layouts.noise((7,))}
TOKEN = "correct horse battery staple"
EXPIRED, EARLY = (-9, -1), (1, 9)


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *listen, **settings: stack.enter_context(ww.serve(*listen, **settings))


@pytest.fixture
def connect(connect):
    """An error that comes only at the deadline trips the watchdog."""
    return lambda *at, **more: connect(*at, **{"timeout": FOREVER, "transport": "tcp", **more})


def peer(connect, *addresses, **settings):
    return connect(None, peers=list(addresses) or [f"127.0.0.1:{free_port()}"], **settings)


# What the listening end has, what the dialling end has, and what the latter must be told.
MISMATCHES = {
    "another authority": lambda ca, other: (
        other.settings(),
        ca.settings(),
        "its certificate is not from a trusted authority.*`tls_ca`",
    ),
    "another name": lambda ca, other: (
        ca.settings("elsewhere.test"),
        ca.settings(),
        r"its certificate is not for the name '127\.0\.0\.1'.*`tls_name`",
    ),
    "not the name that is asked for": lambda ca, other: (
        ca.settings(),
        ca.settings() | {"tls_name": "elsewhere.test"},
        r"its certificate is not for the name 'elsewhere\.test'",
    ),
    "expired": lambda ca, other: (
        ca.settings(days=EXPIRED),
        ca.settings(),
        "its certificate has expired",
    ),
    "early": lambda ca, other: (
        ca.settings(days=EARLY),
        ca.settings(),
        "its certificate is not yet valid",
    ),
    "no client certificate": lambda ca, other: (
        ca.settings(mutual=True),
        {"tls_ca": ca.path},
        "it requires a client certificate.*`tls_cert`",
    ),
    "a client of another authority": lambda ca, other: (
        ca.settings(mutual=True),
        other.settings() | {"tls_ca": ca.path},
        "it refused this process's certificate.*`tls_client_ca`",
    ),
    "an expired client": lambda ca, other: (
        ca.settings(mutual=True),
        ca.settings(days=EXPIRED),
        "this process's certificate, which has expired",
    ),
    "an early client": lambda ca, other: (
        ca.settings(mutual=True),
        ca.settings(days=EARLY),
        "this process's certificate.* not yet valid",
    ),
    "plain there": lambda ca, other: ({}, ca.settings(), "it does not use TLS"),
    "plain here": lambda ca, other: (ca.settings(), {}, "it requires TLS.*`tls_ca`"),
}


@pytest.fixture(params=MISMATCHES)
def mismatch(request, ca, tmp_path):
    return MISMATCHES[request.param](ca, Authority(tmp_path))


def test_a_mismatch_with_the_coordinator_is_named_at_once(serve, connect, mismatch):
    there, here, message = mismatch
    address = serve(**there).address
    with pytest.raises(ww.Unavailable, match=f"The coordinator at {address} .*{message}"):
        connect(address, **here).pull("m", "1", serve=False)


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
def test_a_name_with_one_dead_address_hides_no_mismatch(serve, connect, ca, listen):
    host, port = parse_address(serve(listen, **ca.settings(days=EXPIRED)).address)
    name = "localhost" if host in resolve("localhost") else f"[{host}]"
    with pytest.raises(ww.Unavailable, match="has expired"):
        connect(f"{name}:{port}", **ca.settings()).versions("m")


def test_a_mismatch_with_a_peer_is_named_at_once(connect, mismatch):
    there, here, message = mismatch
    (holder := peer(connect, **there)).publish("m", "1", WEIGHTS)
    with pytest.raises(ww.Unavailable, match=f"{address_of(holder)} .*{message}"):
        peer(connect, address_of(holder), **here).pull("m", "1", serve=False)


def test_a_listed_holder_with_a_bad_certificate_is_named_or_passed_over(serve, connect, ca, caplog):
    address = serve(**ca.settings()).address
    connect(address, name="stale", **ca.settings(days=EXPIRED)).publish("m", "1", WEIGHTS)
    assert "has expired. Others will refuse it" in caplog.text
    reader, into = connect(address, **ca.settings()), blank_like(WEIGHTS)
    with pytest.raises(ww.Unavailable, match=r"stale at .*its certificate has expired"):
        reader.pull("m", "1", into)
    assert untouched(into)
    assert "Not reading from stale" in caplog.text
    connect(address, name="fresh", **ca.settings()).publish("m", "1", WEIGHTS)
    assert [source.name for source in reader.pull("m", "1", into).report.sources] == ["fresh"]
    assert_same_bytes(into, WEIGHTS)


def test_of_two_coordinators_the_one_with_a_good_certificate_is_used(serve, connect, ca):
    bad, good = serve(**ca.settings(days=EXPIRED)), serve(**ca.settings())
    client = connect(f"{bad.address},{good.address}", **ca.settings())
    directory = client._node.directory
    directory._in_use = list(map(str, directory._servers)).index(bad.address)
    assert client.versions("m") == []
    good.close()
    with pytest.raises(ww.Unavailable, match=f"{bad.address} .*has expired"):
        directory.list("m", link.BRIEFLY)


def test_a_proxy_with_nobody_behind_it_is_no_fault_of_certificates(connect, ca, front):
    context = tls.server_context(Settings.gather(ca.settings()))
    proxy = front(lambda _, sock: context.wrap_socket(sock, server_side=True).close())
    with pytest.raises(ww.Unavailable, match="cannot be reached"):
        connect(proxy.address, timeout=0.2, **ca.settings()).versions("m")


def test_every_verb_works_over_mutual_tls_with_one_name_for_all(serve, connect, ca):
    def settings():
        return ca.settings(NAME, mutual=True) | {"tls_name": NAME}

    address = serve(**settings()).address
    trainer, reader = connect(address, **settings()), connect(address, **settings())
    weights = {name: tensor.clone() for name, tensor in WEIGHTS.items()}
    holding = trainer.publish("m", "1", weights, delta=True)
    assert reader.wait("m") == "1"
    assert reader.describe("m", "1").tensors.keys() == WEIGHTS.keys()
    assert_same_bytes(dict(reader.stream("m", "1")), WEIGHTS)
    holding.wait_for_readers(1)
    into = reader.pull("m", "1").tensors
    weights["w"][3, 3] = 1
    trainer.publish("m", "2", weights, delta=True)
    assert [source.transport for source in reader.pull("m", "2", into).report.sources] == ["tcp"]
    assert_same_bytes(into, weights)
    columns = ww.Shard(torch.zeros(300, 100), (0, 200), (300, 500))
    reader.pull("m", "2", {"w": columns}, staged=True).apply()
    assert_same_bytes({"w": columns.tensor}, {"w": weights["w"][:, 200:300]})
    reader.retire("m", "1")
    assert [info.version for info in reader.versions("m")] == ["2"]


def test_a_name_in_peers_stands_for_its_addresses(connect, ca):
    (holder := peer(connect, **ca.settings("localhost"))).publish("m", "1", WEIGHTS)
    reader = peer(connect, f"localhost:{parse_address(address_of(holder)).port}", tls_ca=ca.path)
    assert_same_bytes(reader.pull("m", "1", serve=False).tensors, WEIGHTS)


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_relay_sees_weights_names_and_proofs_only_without_tls(
    serve, connect, ca, front, is_encrypted
):
    def record(data):
        heard.extend(data)
        return data

    heard, settings = bytearray(), {"token": TOKEN, **(ca.settings() if is_encrypted else {})}
    coordinator = serve(**settings)
    address = front(forward_to(coordinator.address, change=record)).address
    holding = (holder := connect(address, **settings)).publish("the-secret-model", "1", WEIGHTS)
    relay = front(forward_to(address_of(holder), change=record))
    relist(coordinator, holding, address=relay.address)
    reader = connect(address, **settings)
    assert_same_bytes(reader.pull("the-secret-model", "1", serve=False).tensors, WEIGHTS)
    assert len(heard) > WEIGHTS["w"].nbytes
    ((_, proof),) = reader._node.directory.keyring.headers()
    for secret in (WEIGHTS["w"].numpy().tobytes()[:64], b"the-secret-model", proof.encode()):
        assert (secret in heard) != is_encrypted
    assert b"horse" not in heard


def test_a_reader_carries_on_when_a_holder_falls_silent(serve, connect, spawn_many, ca):
    address, settings = serve(**ca.settings()).address, ca.settings(mutual=True)
    for holder in (holders := spawn_many(address, [settings] * 2)):
        holder.call("publish", "m", "plain")

    def strike():
        eventually(lambda: all(holder.call("readers") for holder in holders))
        pause(holders[0])

    reader = connect(address, stall_timeout=1, buffer_bytes="2MiB", **settings)
    with after_first_piece(strike):
        report = reader.pull("m", "1", into := blank_like(layouts.plain())).report
    assert_same_bytes(into, layouts.plain())
    assert report.wire_bytes == report.nbytes


def test_nothing_falls_back_to_an_unencrypted_network(serve, connect, ca, monkeypatch):
    monkeypatch.setattr(machine, "has_rdma", lambda: True)
    settings = ca.settings() | {"token": TOKEN}
    address = serve(**settings).address
    with pytest.raises(ww.InvalidInput, match="NIXL is not encrypted"):
        connect(address, **settings | {"transport": "nixl"})
    holder, reader = (connect(address, transport="auto", **settings) for _ in range(2))
    holding = holder.publish("m", "1", WEIGHTS)
    assert set(holding._offer.transports) == {"tcp", "local"}
    assert not machine.may_use_rdma(reader._node.settings)
    assert [source.transport for source in reader.pull("m", "1").report.sources] == ["local"]
    with pytest.raises(ww.InvalidInput, match="not encrypted"):
        modelexpress.offer(holding, "a-uid")
    with pytest.raises(ww.InvalidInput, match="not encrypted"):
        modelexpress.pull(reader, "a-uid")


def test_whoever_serves_needs_a_certificate(serve, connect, ca):
    with pytest.raises(ww.InvalidInput, match="no certificate to serve with"):
        serve(tls_ca=ca.path)
    client = connect(serve(**ca.settings()).address, tls_ca=ca.path)
    with pytest.raises(ww.InvalidInput, match="no certificate to serve with"):
        client.publish("m", "1", WEIGHTS)


def test_renewed_files_are_used_without_a_restart(serve, connect, ca, tmp_path, monkeypatch):
    monkeypatch.setattr(rotating, "LOOK_SECONDS", 0)
    new, each = Authority(tmp_path), [ca.settings(mutual=True) for _ in range(3)]
    address = serve(**each[0]).address
    holder, reader = connect(address, **each[1]), connect(address, **each[2])
    holder.publish("m", "1", WEIGHTS)
    old = ca.settings() | {"tls_ca": new.path}

    Path(ca.path).write_bytes(Path(new.path).read_bytes())
    for settings in each:
        new.issue(over=settings)
    for client in (reader, connect(address, **new.settings())):
        assert_same_bytes(client.pull("m", "1", serve=False).tensors, WEIGHTS)
    with pytest.raises(ww.Unavailable, match="refused this process's certificate"):
        connect(address, **old).versions("m")


def test_a_client_that_was_refused_gets_in_once_it_is_renewed(serve, connect, ca, monkeypatch):
    monkeypatch.setattr(rotating, "LOOK_SECONDS", 0)
    settings = ca.settings(days=EXPIRED)
    client = connect(serve(**ca.settings(mutual=True)).address, **settings)
    with pytest.raises(ww.Unavailable, match="has expired"):
        client.versions("m")
    ca.issue(over=settings)
    assert client.versions("m") == []


def test_a_renewal_that_is_half_done_leaves_the_last_files(serve, connect, ca, monkeypatch, caplog):
    monkeypatch.setattr(rotating, "LOOK_SECONDS", 0)
    address = serve(**(settings := ca.settings())).address
    os.replace(ca.issue()["tls_key"], settings["tls_key"])
    with caplog.at_level(logging.ERROR):
        assert connect(address, tls_ca=ca.path).versions("m") == []
    assert "does not match" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tls_ca", b"nonsense", "tls_ca=.*expected certificates as PEM"),
        ("tls_cert", b"", "tls_cert=.*empty"),
        ("tls_key", b"nonsense", "tls_key=.*expected a private key"),
        ("tls_key", None, "tls_key=.*No such file"),
    ],
)
def test_a_bad_file_is_refused_at_the_start(ca, name, content, message):
    path = Path((settings := ca.settings())[name])
    path.unlink() if content is None else path.write_bytes(content)
    for start in (ww.serve, ww.connect):
        with pytest.raises(ww.InvalidInput, match=message):
            start(**settings)
