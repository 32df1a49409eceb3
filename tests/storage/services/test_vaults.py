import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest

import weightwire as ww
from tests.storage.test_vaults import LARGE, Contract, names, patient, put
from tests.support.stores import PUBLIC_BUCKET
from tests.support.waiting import eventually
from weightwire.storage.objects.clouds import amazon, base
from weightwire.storage.retrier import Retrier
from weightwire.storage.vaults import open_vault, uploads


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


def is_part(request):
    return bool({"partNumber", "blockid"} & set(request.query))


def in_turn(verdicts, when):
    left = iter(verdicts)
    return lambda request: next(left, None) if when(request) else None


def methods(store):
    return [method for method, _, _ in store.front.requests]


@pytest.fixture
def vault(store):
    return open_vault(store.fresh_uri())


@pytest.fixture
def s3(minio, use):
    return open_vault(use(minio).fresh_uri())


class TestObjects(Contract):
    pass


def test_opening_asks_nothing_and_a_step_asks_little(store):
    uri = store.put_files({"a/": b"", "bare/": b"", "a/0": b"0"})
    vault = open_vault(uri.replace(store.kind, store.kind.upper(), 1) + "/")
    assert (vault.uri, vault.remote, methods(store)) == (uri, True, [])
    assert names(vault) == ["a/0"] and vault.create("a/1", b"1", patient())
    store.front.reset()
    assert vault.create("a/2", b"2", patient()) and vault.get("a/3", 1, patient()) is None
    vault.put("a/3", [b"3"], 1 << 40, patient())
    assert len(names(vault, "a")) == 4
    assert methods(store) == ["PUT", "GET", "PUT", "GET"] and vault.latency > 0


def test_a_store_that_has_answered_may_then_be_slow(minio, s3):
    retrier = Retrier(30, 10, unanswered=1)
    s3.put("a/0", [b"0"], 1, patient())
    assert len(s3.list("a", retrier)) == 1
    minio.front.fault = lambda request: time.sleep(1.5)
    s3.delete(["a/0"], retrier)
    minio.front.reset()
    assert names(s3) == []


def test_a_missing_bucket_does_not_look_empty(store):
    vault = open_vault(store.fresh_uri("absent"))
    for call in (
        lambda: names(vault),
        lambda: vault.get("a", 1, patient()),
        lambda: vault.find("a", patient()),
        lambda: vault.create("a", b"1", patient()),
        lambda: put(vault, "a", LARGE),
        lambda: vault.delete(["a"], patient()),
    ):
        with pytest.raises(ww.NotFound, match="'absent' does not exist"):
            call()


def test_refused_writes(store, vault):
    store.front.fault = lambda r: error(403, "AccessDenied") if r.method != "GET" else None
    for call in (
        lambda: vault.create("a", b"1", patient()),
        lambda: put(vault, "a", LARGE),
        lambda: vault.delete(["a"], patient()),
    ):
        with pytest.raises(ww.Unauthorized, match="may write and delete"):
            call()


def test_one_refused_deletion_in_a_batch(minio, s3):
    key = s3.uri.split("/", 3)[3] + "/a"
    row = f"<Error><Key>{key}</Key><Code>AccessDenied</Code><Message>No</Message></Error>"
    minio.front.fault = lambda r: (200, {}, f"<DeleteResult>{row}</DeleteResult>".encode())
    with pytest.raises(ww.Unauthorized, match="right to delete"):
        s3.delete(["a", "b"], patient())


def test_parts_outlast_trouble(store, vault):
    store.front.fault = in_turn([(503, {}), (429, {}), (500, {}), (503, {})], is_part)
    vault.put("a", iter([LARGE]), len(LARGE), Retrier(0.5, 10))
    assert vault.get("a", len(LARGE), patient()) == LARGE


def test_a_stalled_part_is_sent_again(minio, s3, monkeypatch):
    monkeypatch.setattr(base, "_SLOWEST_UPLOAD", 1 << 40)
    minio.front.fault = in_turn(["stall"], lambda r: r.query.get("partNumber") == "2")
    s3.put("a", iter([LARGE]), len(LARGE), Retrier(2, 0.5))
    assert s3.find("a", patient()).size == len(LARGE)


def test_a_part_that_always_fails_aborts_the_upload(minio, s3):
    minio.front.fault = lambda r: (503, {}) if r.query.get("partNumber") == "2" else None
    with pytest.raises(ww.Unavailable, match=r"Cannot write .* answers 503"):
        s3.put("a", [LARGE], len(LARGE), Retrier(0.1, 10))
    assert "DELETE" in methods(minio) and names(s3) == []
    minio.front.fault = lambda request: (503, {})
    with pytest.raises(ww.Unavailable, match=r"Cannot write .* answers 503"):
        s3.put("a", [b"1"], 1, Retrier(0.1, 0.1))


def test_a_slow_store_holds_the_chunks_back_until_a_cancel(minio, s3, monkeypatch):
    def chunks():
        for number in range(1000):
            taken.append(number)
            if number == uploads._PARTS_IN_FLIGHT:
                threading.Timer(0.1, retrier.cancel).start()
            yield bytes(1000)

    monkeypatch.setattr(uploads, "part_bytes", lambda most: 1000)
    monkeypatch.setattr(uploads, "_ABORT_SECONDS", 0)
    retrier, taken = Retrier(1, 10), []
    minio.front.fault = lambda request: "stall" if is_part(request) else None
    with pytest.raises(ww.Unavailable, match="given up"):
        s3.put("a", chunks(), 1 << 30, retrier)
    assert len(taken) <= uploads._PARTS_IN_FLIGHT + 2
    minio.front.reset()
    eventually(lambda: "DELETE" in methods(minio))


def test_an_upload_takes_up_renewed_keys(minio, s3, monkeypatch):
    def keys(_):
        return "tester", "minio-secret", tokens[-1]

    def note(request):
        seen.append(request.headers["x-amz-security-token"])
        tokens.append("new")
        threading.Event().wait(0.15)  # obstore asks at most ten times a second.
        return (403, {}) if seen[1:] else (200, {}, b"<R><UploadId>1</UploadId></R>")

    tokens, seen, minio.front.fault = ["old"], [], note
    monkeypatch.setattr(amazon.Amazon, "_keys", keys)
    monkeypatch.setattr(amazon, "_KEYS_LIFE", timedelta(minutes=4))
    with pytest.raises(ww.Unauthorized):
        put(s3, "a", LARGE)
    assert seen[:2] == ["old", "new"]


def test_a_create_whose_reply_is_lost(store, vault):
    def lose(request):
        if request.method == "PUT" and not lost:
            with store.front.answer(request):
                lost.append(request)
            return 503, {}
        return None

    lost, store.front.fault = [], lose
    assert vault.create("a", b"1", patient()) and lost


def test_a_create_that_meets_another(minio, s3):
    conflict = error(409, "ConditionalRequestConflict")
    minio.front.fault = in_turn([conflict], lambda request: request.method == "PUT")
    assert s3.create("a", b"1", patient()) and s3.get("a", 1, patient()) == b"1"


def test_a_store_without_conditions_is_refused(minio, s3):
    minio.put_files({"a": b"1"}, s3.uri)
    minio.front.fault = lambda r: (200, {"ETag": '"e"'}) if r.method == "PUT" else None
    assert not s3.create("a", b"2", patient()) and "PUT" not in methods(minio)
    with pytest.raises(ww.InvalidInput, match="ignores conditional writes"):
        s3.create("b", b"1", patient())
    assert methods(minio).count("POST") == 1  # It is deleted again.
    minio.front.fault = lambda r: error(501, "NotImplemented") if r.method == "PUT" else None
    with pytest.raises(ww.InvalidInput, match="rejects conditional writes"):
        s3.create("b", b"1", patient())


def test_s3_hides_absence_from_those_who_may_not_list(minio, s3):
    minio.put_files({"a/b": b"1"}, s3.uri)
    minio.front.fault = lambda request: None if request.lists else error(403, "AccessDenied")
    assert s3.get("a/c", 1, patient()) is s3.find("a/c", patient()) is None
    with pytest.raises(ww.Unauthorized, match="refused to this credential"):
        s3.get("a/b", 1, patient())
    minio.front.fault = lambda request: error(403, "AccessDenied")
    with pytest.raises(ww.Unauthorized, match=r"absent file.*s3:ListBucket"):
        s3.get("a/c", 1, patient())


def test_writes_follow_the_region(minio, use):
    uri = use(minio, AWS_REGION="us-west-2", AWS_CONDITIONAL_PUT="disabled").fresh_uri()
    put(open_vault(uri), "a", LARGE)
    assert open_vault(uri).create("b", b"1", patient())


def test_an_azure_signature_may_write(azurite, use):
    use(azurite, AZURE_STORAGE_KEY=None, AZURE_STORAGE_SAS_TOKEN=azurite.sas("rwdlc"))
    vault = open_vault(azurite.fresh_uri())
    assert vault.create("a", b"1", patient())
    vault.delete(["absent", "a"], patient())
    assert names(vault) == []


def test_an_anonymous_google_write_looks_for_no_credential(gcs, use):
    use(gcs, GOOGLE_APPLICATION_CREDENTIALS=None, **gcs.anonymous)
    put(vault := open_vault(gcs.fresh_uri(PUBLIC_BUCKET)), "a", b"1")
    vault.delete(["a"], patient())
    assert methods(gcs) == ["PUT", "DELETE"]


def test_after_a_fork_and_after_the_main_thread(s3):
    code = f"""
import os, signal, threading
from weightwire import InvalidInput
from weightwire.storage.retrier import Retrier
from weightwire.storage.vaults import open_vault
(vault := open_vault({s3.uri!r})).list("", Retrier(20, 10))
if not os.fork():
    signal.alarm(10)
    try:
        vault.list("", Retrier(20, 10))
    except InvalidInput as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
def last():
    threading.main_thread().join()
    vault.put("last", [b"1"], 1, Retrier(20, 10))
threading.Thread(target=last).start()
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "spawn" in printed and names(s3) == ["last"]
