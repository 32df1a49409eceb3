import json
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import weightwire as ww
from tests.support.stores import PUBLIC_BUCKET
from tests.support.waiting import eventually, free_port
from weightwire.layout.columns import ints
from weightwire.storage.objects import ranges
from weightwire.storage.objects.place import ObjectPlace
from weightwire.storage.retrier import Retrier

DATA = random.Random(0).randbytes(5_000_000)
ODD_NAMES = ["a b", "café/模型", "100%", "a%2Fb", "a+b", "a#b", "a?b=c&d", "[x]~*'<y>"]
ENDPOINTS = {"s3": "AWS_ENDPOINT_URL", "gs": "GOOGLE_BASE_URL", "az": "AZURE_STORAGE_ENDPOINT"}
NO_AWS_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


def patient():
    return Retrier(20, 10)


def place_at(uri):
    return ObjectPlace(uri, patient())


def read(place, name="w", retrier=None):
    file = place.find(name)
    return place.read(file, 0, file.size, retrier or patient())


def by_url(request):
    return "Authorization" not in request.headers


def first(times, verdict, when=lambda request: True):
    seen = count()
    return lambda request: verdict if when(request) and next(seen) < times else None


def watch(store, fault=lambda request: None):
    """The requests from now on."""
    seen = []
    store.front.fault = lambda request: seen.append(request) or fault(request)
    return seen


def failure(kind, match, uri, retrier=None):
    with pytest.raises(kind, match=match) as caught:
        ObjectPlace(uri, retrier or patient())
    message = str(caught.value)
    assert "\n" not in message and not re.search("sig=|Signature=|[-:/\n]secret|secret-", message)
    assert caught.value.__cause__ is None


@pytest.fixture(params=["signed", "fallback"])
def way(request):
    return request.param


@pytest.fixture
def place(store, way):
    """It holds `DATA` as "w", and has settled on that way of reading."""
    place = place_at(store.put_files({"w": DATA}))
    seen = watch(store, lambda r: (403, {}) if way == "fallback" and by_url(r) else None)
    for _ in range(2):
        assert place.read(place.find("w"), 1, 3, patient()) == DATA[1:3]
    assert [*map(by_url, seen)] == [True, True] + [False, False] * (way == "fallback")
    store.front.reset()
    yield place
    place.close()


def test_listings_agree_and_keep_to_the_prefix(store):
    uri = store.put_files({"a": b"1", "empty": b"", "sub/b": b"22", "sub/deep/empty": b""})
    store.put_files({"other": b"3"}, f"{uri}-2")
    store.put_files(dict.fromkeys(["", "sub/", "bare/", "old_$folder$"], b""), uri)
    everything = place_at(uri).everything()
    sizes = {name: file.size for name, file in everything.items()}
    assert sizes == {"a": 1, "empty": 0, "sub/b": 2, "sub/deep/empty": 0}
    place = place_at(uri.replace(store.kind, store.kind.upper(), 1) + "/")
    assert (place.model, place.entry) == (uri, "")
    assert place.top() == {name: everything[name] for name in ("a", "empty")}
    for _ in range(2):
        store.front.reset()
        assert {name: place.find(name) for name in everything} == everything
        for name in "absent", "sub", "sub/absent", "../model-2/other", "sub//b", "":
            assert place.find(name) is None
    assert store.front.requests == []
    assert read(place, "empty") == b""


def test_a_later_listing_keeps_to_what_was_seen(store):
    place = place_at(uri := store.put_files({"a": b"1"}))
    store.put_files({"a": b"2"}, uri)
    assert place.everything() == place.top() != place_at(uri).top()


def test_more_objects_than_a_page_holds(store, use):
    names = [f"{number:04}" for number in range(210 if store.kind == "gs" else 1010)]
    uri = store.put_files(dict.fromkeys(names, b"x"))
    if store.kind == "az":  # Its pages hold 5,000, and only a SAS lets the front ask for fewer.
        use(store, AZURE_STORAGE_KEY=None, AZURE_STORAGE_SAS_TOKEN=store.sas())
    turns = count()

    def refuse_every_other(request):
        request.target += "&maxresults=1000" * (store.kind == "az")
        return (503, {}) if next(turns) % 2 else None

    store.front.fault = refuse_every_other
    place = place_at(uri)
    assert sorted(place.top()) == sorted(place.everything()) == names
    assert len(store.front.requests) > 4


def test_odd_keys(store, way):
    uri = store.put_files({n: n.encode() for n in ODD_NAMES}, store.fresh_uri() + " é%20+#?")
    seen = watch(store, lambda r: (403, {}) if way == "fallback" and by_url(r) else None)
    place = place_at(uri)
    assert [read(place, name).decode() for name in ODD_NAMES] == ODD_NAMES
    if store.kind == "s3":  # For the others, obstore gets the signatures of such keys wrong.
        assert by_url(seen[-1]) == (way == "signed")
    assert sorted(place.everything()) == sorted(ODD_NAMES)


def test_a_uri_may_name_one_object(store):
    uri = store.put_files({"w": b"1", "w2": b"2", "sub/x": b"3"})
    place = place_at(f"{uri}/w")
    assert (place.model, place.entry, read(place)) == (f"{uri}/w", "w", b"1")
    assert read(place, "sub/x") == b"3"
    assert sorted(place.top()) == ["w", "w2"]
    failure(ww.NotFound, "nothing at", f"{uri}/w/")
    store.front.fault = lambda request: (403, {}) if request.lists else None
    assert read(place_at(f"{uri}/w")) == b"1"


def test_the_top_of_a_bucket(store):
    uri = store.put_files({"w": b"1"}, f"{store.kind}://{PUBLIC_BUCKET}")
    assert read(place_at(uri)) == read(place_at(f"{uri}/w")) == b"1"


def test_an_azure_directory_is_no_file(azurite, use):
    uri = use(azurite).put_files({"w": b"1"})
    azurite.put_directory(f"{uri}/folder")
    assert list(place_at(uri).everything()) == ["w"]
    failure(ww.NotFound, "nothing at", f"{uri}/folder")


def test_ranges_from_many_threads(store, place):
    spans = [(0, 1), (7, 2_500_001), (len(DATA) - 1, len(DATA)), (0, len(DATA))]
    with ThreadPoolExecutor(4) as pool:
        got = pool.map(lambda span: place.read(place.find("w"), *span, patient()), spans)
        assert all(data == DATA[start:end] for data, (start, end) in zip(got, spans, strict=True))
    assert store.front.bytes_served("/w") == sum(end - start for start, end in spans)
    assert place.latency > 0


def test_a_stream_fills_scattered_runs_after_a_close(place):
    place.close()
    memory = np.zeros(30, dtype=np.uint8)
    with place.reading(place.find("w"), 100, 115, patient()) as stream:
        stream(ints([(memory.ctypes.data + 20, 10)]))
        stream(ints([(memory.ctypes.data, 2), (memory.ctypes.data + 5, 3)]))
    assert memory.tobytes() == DATA[110:112] + bytes(3) + DATA[112:115] + bytes(12) + DATA[100:110]


@pytest.mark.parametrize("change", ["same size", "deleted", "no If-Match"])
def test_a_changed_object_is_refused(store, place, change):
    store.put_files({"w": None if change == "deleted" else DATA[::-1]}, place.model)
    if change == "no If-Match":
        headers = {"ETag": '"other"', "Content-Range": f"bytes 0-0/{len(DATA)}"}
        headers["Last-Modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        store.front.fault = lambda request: (206, headers, b"x")
    with pytest.raises(ww.Unavailable, match="changed while it was read"):
        place.read(place.find("w"), 0, 1, patient())


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_obeyed(store, status):
    place = place_at(store.put_files({"w": b"1"}))
    store.front.reset()
    store.front.fault = first(1, (status, {"Retry-After": "0.5"}))
    assert read(place) == b"1"
    refused, again = (when for _, _, when in store.front.requests)
    assert again - refused >= 0.5


def test_cut_and_refused_replies_are_resumed(store, place):
    verdicts = iter(["cut", (503, {}), (429, {}), "cut"])
    seen = watch(store, lambda request: next(verdicts, None))
    assert read(place) == DATA
    assert not seen[-1].headers["Range"].startswith("bytes=0-")


def test_a_stalled_request_is_made_again(store, place):
    store.front.fault = first(1, "stall")
    assert read(place, retrier=Retrier(20, 0.2)) == DATA


def test_cancelling_ends_a_stalled_read(store, place):
    retrier, store.front.fault = Retrier(1000, 1000), lambda request: "stall"
    threading.Thread(
        target=lambda: eventually(lambda: store.front.requests) and retrier.cancel()
    ).start()
    with pytest.raises(ww.Unavailable, match="given up"):
        read(place, retrier=retrier)


def test_signatures_are_kept_and_renewed(minio, use, monkeypatch):
    import obstore

    place, signed, sign = place_at(use(minio).put_files({"w": b"1"})), [], obstore.sign
    monkeypatch.setattr(obstore, "sign", lambda *asked: signed.append(1) or sign(*asked))
    assert (read(place), read(place), len(signed)) == (b"1", b"1", 1)
    monkeypatch.setattr(ranges, "_SIGN_AGAIN_SECONDS", 0)
    seen = watch(minio, first(1, (400, {})))
    assert (read(place), len(signed)) == (b"1", 2)
    assert (read(place), len(signed)) == (b"1", 3)
    assert all(map(by_url, seen))


def test_a_right_that_is_withdrawn(store, place):
    store.front.fault = lambda request: (403, {})
    with pytest.raises(ww.Unauthorized, match="refused to this credential"):
        read(place)


def test_a_google_machine_that_may_not_sign(gcs, use):
    uri = gcs.put_files({"w": DATA}, gcs.fresh_uri(PUBLIC_BUCKET))
    use(gcs, GOOGLE_APPLICATION_CREDENTIALS=None)
    token = json.dumps({"access_token": "machine", "expires_in": 3600}).encode()
    seen = watch(gcs, lambda r: (200, {}, token) if r.path.endswith("/token") else None)
    assert read(place_at(uri)) == DATA
    assert seen[-1].headers["Authorization"] == "Bearer machine"


def test_a_listing_outlasts_trouble_within_its_patience(store):
    uri = store.put_files({"w": b"1"})
    verdicts = iter([(429, {}), (503, {}), (500, {}), "cut"])
    store.front.fault = lambda request: next(verdicts, None)
    assert list(place_at(uri).top()) == ["w"]
    store.front.fault = lambda request: (503, {})
    failure(ww.Unavailable, "answers 503", uri, Retrier(0.2, 1))


def test_an_endpoint_that_does_not_answer(store, use):
    store.front.fault = lambda request: "stall"
    failure(ww.Unavailable, "does not answer", store.fresh_uri(), Retrier(1000, 0.2, 0.1))
    use(store, **{ENDPOINTS[store.kind]: f"http://127.0.0.1:{free_port()}"})
    failure(ww.Unavailable, "does not answer", store.fresh_uri(), Retrier(1000, 1000, 0.1))


def test_an_endpoint_that_is_something_else(store):
    store.front.fault = lambda request: (200, {}, b"<html>Welcome")
    failure(ww.Unavailable, f"as an object store.*{ENDPOINTS[store.kind]}", store.fresh_uri())


@pytest.mark.parametrize("url", ["minio:9000", "http://a b", "http://u:secret@h", "http://h:99999"])
def test_a_malformed_endpoint(store, use, url):
    use(store, **{ENDPOINTS[store.kind]: url})
    failure(ww.InvalidInput, ENDPOINTS[store.kind], store.fresh_uri())


def test_what_is_missing(store):
    failure(ww.NotFound, "'absent' does not exist", store.fresh_uri("absent"))
    failure(ww.NotFound, "nothing at", store.fresh_uri())
    failure(ww.NotFound, "nothing at", store.put_files({"": b""}))


def test_a_key_that_cannot_be_addressed(gcs, use):
    with pytest.raises(ww.InvalidInput, match="empty part"):
        place_at(use(gcs).put_files({"w": b"1", "a/b//c": b"1"})).everything()


def test_wrong_and_absent_credentials(store, use):
    uri = store.put_files({"w": b"1"})
    (variable,) = store.wrong_credential
    use(store, **store.wrong_credential)
    failure(ww.Unauthorized, f"refused to this credential.*{variable}", uri)
    use(store, **{variable: None, "AWS_ACCESS_KEY_ID": None})
    failure(ww.Unauthorized, f"No credential.*{variable}.*SKIP_SIGNATURE", uri)
    use(store, **store.anonymous)
    failure(ww.Unauthorized, "anonymous", uri)


def test_malformed_credentials(store, use):
    (variable,) = store.wrong_credential
    use(store, **{variable: "a\nsecret"})
    failure(ww.InvalidInput, variable, store.fresh_uri())


def test_a_public_bucket_is_read_by_plain_urls(store, use):
    uri = store.put_files({n: n.encode() for n in ODD_NAMES}, store.fresh_uri(PUBLIC_BUCKET))
    use(store, **store.anonymous, **dict.fromkeys(store.wrong_credential))
    place, seen = place_at(uri), watch(store)
    assert [read(place, name).decode() for name in ODD_NAMES] == ODD_NAMES
    assert not any(r.query or "User-Agent" in r.headers for r in seen if r.method == "GET")


def test_the_region_is_followed_or_else_named(minio, use):
    uri = minio.put_files({"w": b"1"})
    use(minio, AWS_REGION=None, AWS_DEFAULT_REGION="us-west-2")
    assert read(place_at(uri)) == b"1"
    minio.front.fault = lambda request: (301, {})
    failure(ww.InvalidInput, "'us-west-2': set AWS_REGION", uri)


def test_aws_variables(minio, use):
    uri = minio.put_files({"w": b"1"})
    use(
        minio,
        AWS_ENDPOINT_URL_S3=f"{minio.front.url}/",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}",
        AWS_ACCESS_KEY_ID=minio.env["AWS_ACCESS_KEY_ID"] + "\n",
    )
    assert read(place := place_at(uri.replace("s3", "s3a", 1))) == b"1"
    assert place.model == uri
    seen = watch(use(minio, AWS_SESSION_TOKEN="secret-token"))
    failure(ww.Unauthorized, "refused", uri)
    assert seen[0].headers["x-amz-security-token"] == "secret-token"
    use(minio, AWS_SECRET_ACCESS_KEY=None)
    failure(ww.Unauthorized, "AWS_SECRET_ACCESS_KEY", uri)


def test_aws_profiles(minio, use, tmp_path):
    uri, config, keys = minio.put_files({"w": b"1"}), tmp_path / "config", tmp_path / "keys"
    access, secret = (minio.env[name] for name in NO_AWS_KEYS)
    keys.write_text(f"[filed]\naws_access_key_id={access}\naws_secret_access_key={secret}\n")
    printed = tmp_path / "printed"
    printed.write_text(json.dumps({"Version": 1, "AccessKeyId": access, "SecretAccessKey": secret}))
    config.write_text(
        f"[profile filed]\nregion=eu-west-1\nendpoint_url={minio.front.url}\n"
        f"[profile helped]\nregion=eu-west-1\ncredential_process=cat {printed}\nservices=own\n"
        f"[services own]\ns3=\n  endpoint_url={minio.front.url}\n"
        "[profile failing]\ncredential_process=cat /absent/secret\n"
    )
    files = {"AWS_CONFIG_FILE": config, "AWS_SHARED_CREDENTIALS_FILE": keys, **NO_AWS_KEYS}
    for profile in "filed", "helped":
        use(minio, AWS_PROFILE=profile, AWS_REGION=None, AWS_ENDPOINT_URL=None, **files)
        assert read(place_at(uri)) == b"1"
        assert len(minio.front.requests) == 2
    use(minio, AWS_PROFILE="failing", **files)
    failure(ww.Unauthorized, "cannot be loaded", uri)
    use(minio, AWS_PROFILE="absent", **files)
    failure(ww.InvalidInput, "'absent' does not exist: correct AWS_PROFILE", uri)
    config.write_text("a-secret")
    failure(ww.InvalidInput, "AWS_CONFIG_FILE", uri)


def test_google_variables(gcs, use):
    uri = gcs.put_files({"w": b"1"}, gcs.fresh_uri(PUBLIC_BUCKET))
    host = gcs.front.url.removeprefix("http://")
    seen = watch(use(gcs, GOOGLE_BASE_URL=None, STORAGE_EMULATOR_HOST=host))
    assert read(place_at(uri.replace("gs", "gcs", 1))) == b"1"
    assert all(map(by_url, seen))
    seen = watch(use(gcs, GOOGLE_APPLICATION_CREDENTIALS=None, GOOGLE_BEARER_TOKEN="token\n"))
    assert read(place_at(uri)) == b"1"
    assert [request.headers["Authorization"] for request in seen] == ["Bearer token"] * 2


def test_azure_connection_strings(azurite, use):
    uri, endpoint = azurite.put_files({"w": b"1"}), azurite.env["AZURE_STORAGE_ENDPOINT"]
    others = {"AZURE_STORAGE_ENDPOINT": None, **azurite.wrong_credential}
    for text in (
        f"AccountName={azurite.account};AccountKey={azurite.key};BlobEndpoint={endpoint};",
        f"BlobEndpoint={endpoint}/; SharedAccessSignature=?{azurite.sas()}",
    ):
        use(azurite, AZURE_STORAGE_CONNECTION_STRING=text, **others)
        assert read(place_at(uri)) == b"1"
        assert len(azurite.front.requests) == 2
    use(azurite, AZURE_STORAGE_CONNECTION_STRING="a-secret")
    failure(ww.InvalidInput, "AZURE_STORAGE_CONNECTION_STRING is malformed", uri)
    use(azurite, AZURE_STORAGE_KEY=None, AZURE_STORAGE_SAS_TOKEN=azurite.sas("r"))
    failure(ww.Unauthorized, "refused", uri)


def test_an_azure_login_that_is_refused(azurite, use):
    login = {f"AZURE_{name}": "x" for name in ("CLIENT_ID", "CLIENT_SECRET", "TENANT_ID")}
    use(azurite, AZURE_STORAGE_KEY=None, AZURE_AUTHORITY_HOST=azurite.front.url, **login)
    azurite.front.fault = lambda request: (401, {})
    failure(ww.Unauthorized, "login .* is refused", azurite.fresh_uri())


def test_azure_accounts(azurite, use):
    uri = azurite.put_files({"w": b"1"})
    full = uri.replace("az://models", f"abfss://models@{azurite.account}.dfs.core.windows.net")
    use(azurite, AZURE_STORAGE_ACCOUNT=None)
    assert read(place_at(place_at(full).model)) == b"1"
    failure(ww.InvalidInput, "set AZURE_STORAGE_ACCOUNT", uri)
    failure(ww.InvalidInput, "not an Azure", full.replace("windows.net", "invalid"))
    use(azurite, AZURE_STORAGE_ACCOUNT="another")
    failure(ww.InvalidInput, "'another'", full)


@pytest.mark.parametrize("rest", ["", "/a", "a b/c", "b/a//c", "b/../c", "b/a\nb", "b/\udcff"])
def test_a_malformed_uri(minio, use, rest):
    use(minio)
    failure(ww.InvalidInput, "does not name objects|not the name of a bucket", f"s3://{rest}")


@pytest.mark.parametrize("package", ["obstore", "botocore"])
def test_without_the_extra(minio, use, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    failure(ww.InvalidInput, r"weightwire\[cloud\]", use(minio).fresh_uri())


def test_a_forked_child_is_told_that_it_cannot_use_a_store(minio, use):
    """obstore's threads do not survive a fork, and its calls would never return."""
    uri = use(minio).put_files({"a": b"1"})
    code = f"""
import os, signal, sys
from weightwire import InvalidInput
from weightwire.storage.retrier import Retrier
from weightwire.storage.objects.place import ObjectPlace
ObjectPlace({uri!r}, Retrier(20, 10))
if not os.fork():
    signal.alarm(10)
    try:
        ObjectPlace({uri!r}, Retrier(20, 10))
    except InvalidInput as error:
        print(error, flush=True)
    os._exit(0)
print(os.wait()[1])
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert re.fullmatch(r".*spawn.*\n0\n", printed), printed
