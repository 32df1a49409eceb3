"""Reaching Valkey, and what is said when that fails."""

import re
import socket
import traceback
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import commands
from tests.support.certificates import Authority
from tests.support.cluster import ROOT, run_valkey
from tests.support.store_contract import LARGE, values
from tests.support.waiting import eventually, free_port
from weightwire.coordinator.stores import open_store
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.redis import COMMANDS
from weightwire.errors import InvalidInput, Unavailable

PASSWORD = "secret :/?#@[é]%"


def assert_works(url):
    with closing(open_store(url)) as one, closing(open_store(url)) as other:
        assert one.swap("k", None, LARGE, 60)
        assert values(other) == {"k": LARGE}
        assert other.swap("k", None, None)
        assert one._backend.list_parts() is not None


def assert_refused(url, kind, message):
    with pytest.raises(kind, match=message) as caught:
        open_store(url)
    assert "secret" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


@pytest.fixture(scope="module")
def guarded():
    with run_valkey(password=PASSWORD) as running:
        yield running


def test_a_password(guarded):
    assert_works(guarded.url)
    at = f"127.0.0.1:{guarded.port}"
    assert_refused(f"redis://{at}", InvalidInput, f"{at} needs a password")
    assert_refused(f"redis://:secret@{at}", InvalidInput, "refused the user or the password")
    assert_refused(f"redis://secret:secret@{at}", InvalidInput, "refused the user or the password")


def test_the_command_says_so_in_one_sentence(guarded):
    url = f"redis://:secret@127.0.0.1:{guarded.port}"
    result = commands.run("serve", "--listen", "127.0.0.1:0", "--store", url)
    commands.assert_one_sentence(result, "refused the user or the password")
    assert "secret" not in result.stderr


def test_a_server_that_quotes_the_password_back():
    with run_valkey("--rename-command", "AUTH", "") as valkey:
        assert_refused(f"redis://:secret@127.0.0.1:{valkey.port}", InvalidInput, "the password")


def test_a_user_with_only_the_documented_rights(guarded):
    rights = f"~weightwire:* &weightwire:* {COMMANDS}"
    assert rights in (ROOT / "docs/stores.md").read_text()
    assert guarded.cli("acl", "setuser", "author", "on", ">secret", *rights.split()) == "OK"
    url = f"valkey://author:secret@127.0.0.1:{guarded.port}/3"
    assert_works(url)
    for lacking in ("-eval", "-hset", "-subscribe", "resetchannels", "resetkeys"):
        guarded.cli("acl", "setuser", "author", *rights.split(), lacking)
        assert_refused(url, InvalidInput, f"give the user `{re.escape(rights)}`")


def test_a_password_file_is_read_again(tmp_path):
    with run_valkey(password="first") as valkey:
        url = f"redis://127.0.0.1:{valkey.port}?password_file={tmp_path}/password"
        assert_refused(url, InvalidInput, "`password_file` cannot be read .No such file")
        (tmp_path / "password").write_text("first\n")
        with closing(open_store(url)) as store:
            (tmp_path / "password").write_text("second\n")
            valkey.cli("config", "set", "requirepass", "second")
            assert int(valkey.cli("-a", "second", "client", "kill", "skipme", "yes")) >= 2
            assert eventually(lambda: store.swap("k", None, b"", 60))


def test_tls(tmp_path):
    with run_valkey(password=PASSWORD, tls=True) as valkey:
        assert_works(valkey.url)
        for authority in (None, Authority(tmp_path).path):
            url = valkey.url_with(ssl_ca_certs=authority)
            assert_refused(url, InvalidInput, "certificate that is not accepted .*(issuer|self)")
        url = valkey.url.replace("127.0.0.1", "localhost")
        assert_refused(url, InvalidInput, "certificate is not valid for 'localhost'")
        assert_refused(f"redis://:secret@127.0.0.1:{valkey.port}", Unavailable, "rediss:// for TLS")


def test_mutual_tls(tmp_path):
    with run_valkey(mutual=True) as valkey:
        assert_works(valkey.url)
        assert_refused(valkey.url_with(ssl_certfile=None), InvalidInput, "requires a client cert")
        cert, key = Authority(tmp_path).issue().values()
        url = valkey.url_with(ssl_certfile=cert, ssl_keyfile=key)
        assert_refused(url, InvalidInput, "refused this coordinator's certificate")


def test_an_expired_certificate():
    with run_valkey(tls=True, expiry=datetime.now(UTC) - timedelta(days=1)) as valkey:
        assert_refused(valkey.url, InvalidInput, "certificate has expired")


def test_a_server_that_is_absent_or_silent(monkeypatch):
    monkeypatch.setattr("weightwire.coordinator.stores.redis.REQUEST_SECONDS", 0.2)
    assert_refused(f"redis://:secret@127.0.0.1:{free_port()}", Unavailable, "Connection refused")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for scheme in ("redis", "rediss"):
            url = f"{scheme}://:secret@127.0.0.1:{silent.getsockname()[1]}"
            assert_refused(url, Unavailable, "cannot be reached .no reply")


def test_servers_that_are_no_single_primary():
    with run_valkey("--cluster-enabled", "yes", "--cluster-port", free_port()) as valkey:
        assert_refused(valkey.url, InvalidInput, "is a Cluster")
    with run_valkey("--replicaof", "127.0.0.1", free_port()) as valkey:
        assert_refused(valkey.url, Unavailable, "read-only replica")


def test_prefixes_and_databases_keep_stores_apart(valkey):
    at, prefix = f"redis://127.0.0.1:{valkey.port}", uuid.uuid4().hex
    urls = f"{at}?prefix={prefix}", f"{at}/1?prefix={prefix}", f"{at}?prefix={prefix}:objects"
    stores = list(map(open_store, urls))
    for number, store in enumerate(stores):
        store.swap(str(number), None, b"", 60)
    for number, store in enumerate(stores):
        with closing(store):
            assert values(store) == {str(number): b""}


@pytest.mark.parametrize(
    ("write", "read", "message"),
    [
        (["set", "theirs"], "get", "another program's data"),
        (["hset", "field", "theirs"], "hgetall", "another program's data"),
        (["hset", "entry-0", f"{1:016}2 new"], "hgetall", "later weightwire wrote, in format 2"),
    ],
)
def test_data_that_is_not_ours_to_write_is_left_alone(valkey, write, read, message):
    prefix = uuid.uuid4().hex
    valkey.cli(write[0], key := f"{prefix}:objects", *write[1:])
    before = valkey.cli(read, key)
    assert_refused(valkey.url_with(prefix=prefix), InvalidInput, message)
    assert valkey.cli(read, key) == before
    assert valkey.cli("keys", f"{prefix}*") == key


def test_a_later_format_that_appears_meanwhile_stops_it(valkey):
    url = valkey.url_with(prefix=(prefix := uuid.uuid4().hex))
    with closing(open_store(url)) as store:
        store.swap("k", None, b"1", 60)
        fields = valkey.cli("hkeys", f"{prefix}:objects").split()
        (name,) = (field for field in fields if field.startswith("entry-"))
        valkey.cli(
            "hset", f"{prefix}:objects", name, later := f"{1:016}2 new", "position", f"{1:016}"
        )
        with pytest.raises(StoreError, match="later weightwire"):
            store.swap("k", None, b"2", 60)
    assert valkey.cli("hget", f"{prefix}:objects", name) == later
