"""Bad input, and servers that are no engines. tests/integrations/engines has the real ones."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import weightwire as ww
from weightwire.integrations import fleet
from weightwire.integrations.engine.options import Options
from weightwire.integrations.fleet.messages import PROTOCOL

NOBODY = "127.0.0.1:9"


def answering(status, body, headers=()):
    return serving(lambda path, request: (status, body), headers)


@contextmanager
def serving(answer, headers=()):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(self.path, request)
            self.send_response(status)
            for header in (*headers, ("Content-Length", len(body))):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.parametrize(
    "urls",
    [[], "", None, [3], "ftp://127.0.0.1", "127.0.0.1:port", [NOBODY, f"http://{NOBODY}/v1/"]],
)
def test_bad_urls_are_refused(urls):
    with pytest.raises(ww.InvalidInput, match="URL"):
        fleet.update(urls, "policy", "1")


def test_secrets_are_not_repeated():
    with pytest.raises(ww.InvalidInput) as url:
        fleet.status(f"http://me:secret@{NOBODY}")
    with pytest.raises(ww.InvalidInput) as key:
        fleet.status(NOBODY, api_key="secret\r\nX-More: 1")
    assert "secret" not in f"{url.value} {key.value}"


@pytest.mark.parametrize(
    ("status", "body"),
    [(200, b"<html>"), (200, b"{}"), (200, b'{"results": [1]}'), (404, b""), (500, b"a\nb\xff")],
)
def test_a_server_that_is_no_engine_is_reported(status, body):
    with answering(status, body) as (url, _), pytest.raises(fleet.UpdateFailed) as failure:
        fleet.update([url, NOBODY], "policy", "1")
    assert [report.state for report in failure.value.reports] == ["unreachable"] * 2
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize(
    ("lora", "route", "status"),
    [("adapter", "/v1/load_lora_adapter", 401), (None, "/start_weight_update", 404)],
)
def test_an_engine_that_turns_the_write_away_is_resumed(lora, route, status):
    """vLLM asks for its key only under /v1, so it lets one who has none pause it."""
    rank = dict.fromkeys(("model", "version", "problem", "torn", "asleep"))
    rank |= {"protocol": PROTOCOL, "ready": True, "resumes": True, "path": "/adapter"}
    state = {"is_paused": False}

    def answer(path, request):
        if path.startswith(("/pause", "/resume")):
            state["is_paused"] = path != "/resume"
        results = [["weightwire"] if b"__dir__" in request else rank]
        return status if path == route else 200, json.dumps(state | {"results": results}).encode()

    with serving(answer) as (url, asked), pytest.raises(fleet.UpdateFailed) as failure:
        fleet.update(url, "policy", "1", lora=lora)
    assert route in asked and failure.value.reports[0].state == "serving"


def test_a_redirect_is_not_followed():
    with (
        answering(200, b"{}") as (elsewhere, asked),
        answering(307, b"", [("Location", elsewhere)]) as (url, _),
    ):
        assert "307" in fleet.status(url, api_key="secret")[0].error
    assert asked == []


def test_a_silent_server_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        (report,) = fleet.status(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.05)
    assert "timed out" in report.error


def test_it_needs_no_torch():
    code = "import sys, weightwire.integrations.fleet; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "extra", ["{", "[]", {"model": "m"}, {"model": "m", "version": 7}, {"token": "t"}]
)
def test_a_bad_extra_config_is_refused(extra):
    with pytest.raises(ww.InvalidInput, match='"model" and "version" together'):
        Options.parse(extra)
