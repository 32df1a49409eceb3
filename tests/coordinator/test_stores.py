"""The store contract in memory and on SQLite, and what no store needs a server to refuse."""

import os
import random
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support.store_contract import OneHandle, TwoHandles
from tests.support.waiting import eventually
from weightwire.coordinator.stores import open_store
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.mirrored.formats import Form, LooseWrite, Pulse, Stored
from weightwire.coordinator.stores.mirrored.loose import LooseStore
from weightwire.coordinator.stores.table import Table
from weightwire.coordinator.stores.watches import Watches
from weightwire.errors import InvalidInput

PULSE = (
    "28b52ffd2061fd010004030000000000000440070001000200000003004000f03f0100610002000000ffffff"
    "ffc3a9002040000000000100000076071000c2673ce4c2a7643c2001"
)


class TestInMemory(OneHandle):
    @pytest.fixture
    def url(self):
        return "memory://"


class TestInAFile(OneHandle, TwoHandles):
    @pytest.fixture
    def url(self, tmp_path):
        return f"sqlite://{tmp_path}/a store.db"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE theirs (x)", "another program"),
        ("PRAGMA application_id = 1465338194; PRAGMA user_version = 2", "later weightwire"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_left_alone(tmp_path, script, message):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript(script)
    before = (tmp_path / "db").read_bytes()
    with pytest.raises(InvalidInput, match=message):
        open_store(f"sqlite://{tmp_path}/db")
    assert (tmp_path / "db").read_bytes() == before


def test_a_later_format_that_appears_meanwhile_stops_it(tmp_path, caplog):
    with (
        closing(open_store(f"sqlite://{tmp_path}/db")) as store,
        closing(sqlite3.connect(tmp_path / "db")) as db,
    ):
        db.execute("PRAGMA user_version = 2")
        eventually(lambda: "in format 2" in caplog.text)
        with pytest.raises(StoreError, match="later weightwire"):
            store.swap("k", None, b"", 60)
        assert db.execute("SELECT * FROM entries").fetchall() == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mysql://user:secret@host", "'mysql://' is not supported"),
        ("user:secret@redis://host", "is not a URL"),
        ("redis://", "not valid"),
        ("redis://:secret/x@127.0.0.1:9", "percent-encoded"),
        ("redis://:secret#x@127.0.0.1:9", "percent-encoded"),
        ("redis://127.0.0.1:secret", "not valid"),
        ("redis://127.0.0.1:9/secret", "not valid"),
        ("redis://secret@127.0.0.1:9", "no colon before its password"),
        ("redis://127.0.0.1:9?secret", "unknown option"),
        ("redis://127.0.0.1:9?prefix=a+secret", "`prefix` must be"),
        ("valkey://127.0.0.1:9?ssl_ca_certs=secret", "begin it with valkeys://"),
        ("rediss://127.0.0.1:9?ssl_ca_certs=/secret", "`ssl_ca_certs` .*No such file"),
        (f"rediss://127.0.0.1:9?ssl_certfile={os.devnull}", "`ssl_certfile` .*PEM"),
        ("kubernetes://", "namespace is not valid"),
        ("kubernetes://user:secret@host", "namespace is not valid"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, message):
    with pytest.raises(InvalidInput, match=message) as caught:
        open_store(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("text", [None, "", "token: 'secret", "[secret]", "users: [secret]"])
def test_kubernetes_needs_a_usable_kubeconfig(tmp_path, monkeypatch, text):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    if text is not None:
        (tmp_path / "config").write_text(text)
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with pytest.raises(InvalidInput, match="KUBECONFIG") as caught:
        open_store("kubernetes://ours")
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


def test_format_1_stays_readable():
    stored = Stored("é/", 5, 6, 20.0, 1.5, Form.ZSTD, b"body")
    assert stored.encode().hex(" ", -8) == (
        "0500000000000000 0600000000000000 0000000000003440 000000000000f83f "
        "0103000000c3a92f 626f6479"
    )
    assert Stored.decode(stored.encode()) == stored
    loose = [LooseWrite("a", b"", 1.0), LooseWrite("é", None, 0.0), LooseWrite("", b"v", 8.0)]
    pulse = Pulse(2.5, 7, 1, False, (3, 2**62), loose)
    assert Pulse.decode(pulse.encode()) == Pulse.decode(bytes.fromhex(PULSE)) == pulse


def test_a_table_agrees_with_a_dictionary():
    chance, table, model, now = random.Random(0), Table(), {}, time.monotonic()
    for _ in range(5000):
        key, now = "".join(chance.choices("ab/", k=chance.randrange(4))), now + 0.01
        if (step := chance.random()) < 0.5:
            model[key] = SimpleNamespace(key=key, deadline=now + chance.random())
            table.put(key, model[key])
        elif step < 0.6:
            assert table.pop(key) is model.pop(key, None)
        elif step < 0.8 and key in model:
            model[key].deadline += chance.random()
        else:
            due = [key for key, row in model.items() if row.deadline <= now]
            assert table.pop_due(now) == {key: model.pop(key) for key in due}
        assert table.under(key) == [model[k] for k in sorted(model) if k.startswith(key)]


@pytest.mark.parametrize("value", [None, b"later"])
@pytest.mark.parametrize("seed", range(20))
def test_a_loose_key_that_is_sent_again_never_undoes_a_later_write(seed, value):
    """Pulses are made, put in the server's order and heard at random moments."""
    stores = [LooseStore(SimpleNamespace(name=n, check=lambda: None), Watches()) for n in "abc"]
    rng, log, places, made = random.Random(seed), [], [0, 0, 0], {}

    def settle():
        for _ in range(400):
            store = stores[who := rng.randrange(3)]
            if rng.random() < 0.5 and places[who] < len(log):
                sender, sent, writes = log[places[who]]
                places[who] += 1
                store.hear_own(sent) if sender == who else store.hear("abc"[sender], writes)
            elif who in made:
                log.append(made.pop(who))
            elif writes := store.take_unsent(sent := time.monotonic())[0]:
                made[who] = who, sent, writes

    stores[0].swap("key", None, b"earlier", 60)
    settle()
    stores[1].swap("key", None, value, 60)
    stores[0].send_again()
    settle()
    assert [(entry := store.get("key")) and entry.value for store in stores] == [value] * 3
