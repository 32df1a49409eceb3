"""What `make fuzz` has found."""

import base64
import json
from urllib.parse import urlsplit

import pytest

import weightwire as ww
from tests.support.canned import answering, framed, http_reply
from weightwire import storage
from weightwire.settings import Settings
from weightwire.storage.fetching.cache import Cache
from weightwire.storage.http.proxies import proxy_headers
from weightwire.storage.hub.api import HubApi
from weightwire.storage.hub.cache import HubCache
from weightwire.storage.names import WORK
from weightwire.storage.objects.refusals import translate
from weightwire.storage.reading.safetensors import read_header
from weightwire.storage.retrier import Retrier

COMMIT = "c" * 40


@pytest.mark.parametrize(
    "files", ['{"a": 1e999}', '{"a": -1}', '{"../a": 1}', "[" * 9000], ids=range(4)
)
def test_a_cache_record_that_makes_no_sense_is_passed_over(tmp_path, files):
    cache = Cache(Settings(cache_dir=str(tmp_path)))
    record = (lease := cache.enter("m", "1")).path / WORK / "entry.json"
    lease.close()
    for listed, count in (('{"a": 1}', 1), (files, 0)):
        record.write_text(f'{{"format": 1, "model": "m", "version": "1", "files": {listed}}}')
        assert len(cache.survey()) == count


def test_a_cached_tree_that_is_nested_deeply_is_passed_over(tmp_path):
    (trees := (cache := HubCache(tmp_path, "org/m")).root / "trees").mkdir(parents=True)
    (trees / f"{COMMIT}.json").write_text("[" * 9000)
    assert cache.tree(COMMIT) is None


def tree_from(*heads):
    api = HubApi("org/m")
    api.endpoint, api.offline = "http://127.0.0.1:9", False
    with answering(*(http_reply(head, b"[]") for head in heads)):
        return api.tree(COMMIT, Retrier(0, 5))


def test_a_redirect_to_no_address_is_the_servers_fault():
    with pytest.raises(ww.Unavailable, match="redirects to what is no address"):
        tree_from(b"HTTP/1.1 302 Found\r\nLocation: http://[")


def test_only_the_query_of_the_next_page_counts():
    ok = b"HTTP/1.1 200 OK"
    assert tree_from(ok + b'\r\nLink: <http://[?cursor=2>; rel="next"', ok) == {}


def test_a_proxys_password_goes_as_the_bytes_that_it_is():
    header = proxy_headers(urlsplit("http://u:\udcff%fe@proxy"))["Proxy-Authorization"]
    assert base64.b64decode(header.removeprefix("Basic ")) == b"u:\xff\xfe"


def test_an_escaped_nul_is_no_path():
    with pytest.raises(ww.InvalidInput, match="Expected a folder"):
        storage.local_path("file:///a%00b", "a folder")


def test_a_shape_of_many_dimensions_is_refused_before_any_work_on_it():
    entry = {"dtype": "U8", "shape": [2**61] * 1000, "data_offsets": [0, 0]}
    data = framed(json.dumps({"a": entry}).encode(), 8)
    with pytest.raises(ww.InvalidInput, match="1,000 dimensions, and the limit is 16"):
        read_header("it", len(data), lambda start, end: data[start:end])


def test_a_code_with_other_digits_is_no_status():
    refusal = translate("request failed for key k (code: 404\u00b2)", None, "az://c")
    assert refusal.status == 400


@pytest.mark.parametrize("size", [b"-5", b"f" * 40])
def test_a_chunk_of_an_impossible_size_breaks_the_reply_off(size):
    reply = http_reply(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked", size + b"\r\n[]\r\n")
    api = HubApi("org/m")
    api.endpoint, api.offline = "http://127.0.0.1:9", False
    with answering(reply), pytest.raises(ww.Unavailable, match="broke off"):
        api.tree(COMMIT, Retrier(0, 5))
