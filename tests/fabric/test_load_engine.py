import base64
import itertools
import logging
import random
import socket
import time

import pytest
from prometheus_client import parser

from tests.support.load import Host, metrics_server, reply

KV = "vllm:kv_cache_usage_perc"
GAUGES = [
    KV,
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "sglang:cache_usage",
    "dynamo_component_gpu_cache_usage_percent",
]
PAGE = f"{KV} 0.25\n"
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture
def engine():
    with metrics_server() as server:
        yield server


@pytest.fixture
def host(tmp_path, engine):
    return Host(tmp_path, metrics_url=engine.url)


@pytest.mark.parametrize("first", range(len(GAUGES)))
def test_the_first_gauge_present_counts(host, engine, first):
    others = "".join(f"{gauge} 0.9\n" for gauge in GAUGES[first + 1 :])
    engine.reply = reply(f"{others}{GAUGES[first]} 0.4\n")
    assert host.beat() == 0.4


PAGES = {
    "timestamp": (f'{KV}{{engine="0"}} 0.5 1700000000000\n', 0.5),
    "series": ("".join(f'{KV}{{engine="{n}"}} 0.{n}\n' for n in (2, 7, 4)), 0.7),
    "awkward label": (f'{KV}{{model="a b}} 0.9 \\" é"}} 5e-1\n', 0.5),
    "blanks": (f"# TYPE {KV} gauge\r\n  {KV}\t0.5\r\n", 0.5),
    "idle": (f"{KV} 0\n", 0.0),
    "above one": (f"{KV} 1.2\n", 1.0),
    "NaN": (f"{KV} NaN\n", None),
    "NaN beside a value": (f'{KV}{{a="1"}} NaN\n{KV}{{a="2"}} 0.5\n', 0.5),
    "NaN before the next gauge": (f"{KV} NaN\nsglang:token_usage 0.5\n", 0.5),
    "infinite": (f"{KV} +Inf\n", None),
    "negative": (f"{KV} -1\n", None),
    "longer names": (f"{KV}_max 0.9\nmy_{KV} 0.9\n# HELP {KV} 0.9\n", None),
    "malformed neighbour": (b'broken{a="\xff 1\n# TYPE x\n' + PAGE.encode(), 0.25),
    "malformed series": (f'{KV}{{a="1 0.9\n{KV} high\n{KV} \n{KV} 0.1 {"9" * 400}\n{PAGE}', 0.25),
    "overlong line": (f'{KV}{{a="{"x" * 9000}"}} 0.9\n{PAGE}', 0.25),
    "empty": ("", None),
}


@pytest.mark.parametrize("case", PAGES)
def test_a_page_is_read(host, engine, case):
    page, load = PAGES[case]
    engine.reply = reply(page)
    assert host.beat() == load


def test_only_the_gauge_of_a_large_page_is_parsed(host, engine, monkeypatch):
    parsed, parse = [], parser.text_string_to_metric_families
    monkeypatch.setattr(
        parser, "text_string_to_metric_families", lambda text: parse(parsed.append(text) or text)
    )
    engine.reply = reply('vllm:latency_bucket{le="0.5"} 17\n' * 10_000 + PAGE)
    assert host.beat() == 0.25
    assert [text.strip() for text in parsed] == [PAGE.strip()]


def test_a_chunked_page_is_read(host, engine):
    chunks = [b"%x\r\n%b\r\n" % (len(part), part) for part in (KV.encode(), b" 0.", b"25\n", b"")]
    engine.reply = [OK, b"Transfer-Encoding: chunked\r\n\r\n", *chunks]
    assert host.beat() == 0.25


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (reply(PAGE, "404 Not Found"), "status 404"),
        (reply(PAGE, "503 Service Unavailable"), "status 503"),
        ([reply(PAGE)[0][:-3]], "IncompleteRead"),
        ([b"not HTTP\r\n"], "BadStatusLine"),
        ([], "RemoteDisconnected"),
        (reply("up 1\n"), KV),
    ],
)
def test_a_failure_is_unknown_and_warns_once(host, engine, caplog, answer, cause):
    for engine.reply, load in [(reply(PAGE), 0.25), (answer, None), (answer, None)] * 2:
        assert host.beat() == load
    (warning,) = caplog.messages
    assert cause in warning


def test_a_redirect_is_not_followed(host, engine, caplog):
    with metrics_server() as elsewhere:
        engine.reply = reply(PAGE, "307 Temporary Redirect", f"Location: {elsewhere.url}\r\n")
        assert host.beat() is None
    assert elsewhere.requests == []
    assert "redirects" in caplog.text


def test_a_proxy_is_ignored(host, monkeypatch):
    with metrics_server() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/metrics"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert host.beat() == 0.25
    assert proxy.requests == []


def test_credentials_and_the_query_are_sent(tmp_path, engine):
    url = engine.url.replace("//", "//me:p%40ss@") + "?key=1"
    assert Host(tmp_path, metrics_url=url).beat() == 0.25
    ((path, headers),) = engine.requests
    assert path == "/metrics?key=1"
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@{live}/metrics?key=hunter2",
        "http://me:hunter2@{closed}/metrics",
        "https://me:hunter2@{closed}/metrics",
        "http://127.0.0.1:hunter2/x@{live}/metrics",
        "http://{live}/metrics?key=hunter2 x",
        "http://me:hunter2@[{live}/metrics",
        "ftp://me:hunter2@{live}/metrics",
        "me:hunter2@{live}",
    ],
)
def test_credentials_are_never_logged(tmp_path, engine, caplog, url):
    caplog.set_level(logging.DEBUG)
    engine.reply = reply("hunter2", "401 hunter2")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports = {"live": engine.server_port, "closed": closed.getsockname()[1]}
        url = url.format(**{name: f"127.0.0.1:{port}" for name, port in ports.items()})
        assert Host(tmp_path, metrics_url=url).beat() is None
    assert "the metrics URL" in caplog.text
    assert "hunter2" not in caplog.text


def trickle():
    while True:
        time.sleep(0.05)
        yield b"x"


@pytest.mark.parametrize("start", [OK + b"Slow: ", OK + b"\r\n" + PAGE.encode()])
def test_a_server_that_trickles_is_hung_up_on(tmp_path, engine, caplog, start):
    engine.reply = itertools.chain([start], trickle())
    assert Host(tmp_path, metrics_url=engine.url, timeout=0.5).beat() is None
    assert engine.hung_up.wait(20)
    assert "timed out" in caplog.text


def test_an_endless_page_is_hung_up_on(host, engine, caplog):
    engine.reply = itertools.chain([OK, b"\r\n"], itertools.repeat(PAGE.encode() * 10_000))
    assert host.beat() is None
    assert engine.hung_up.wait(20)
    assert "larger than" in caplog.text


def test_no_damaged_series_hides_a_whole_one(host, engine):
    rng = random.Random(0)
    pieces = [*'{}{}"",,== \t\\#a0', "NaN", "__name__", 'a="b"']
    endings = ["".join(rng.choices(pieces, k=rng.randrange(10))) for _ in range(5000)]
    lines = [f"{KV}{rng.choice('{ ')}{ending}\n" for ending in endings]
    engine.reply = reply("".join(lines) + PAGE)
    assert host.beat() == 0.25
