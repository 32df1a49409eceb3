"""What `fleet` says to an engine's ranks, and through which of the engine's routes.

The rank is real, around a toy model. The routes are a few lines here in the shape of each engine's,
and tests/integrations/engines holds `fleet` to the real ones.
"""

import json
import os
import tempfile
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

from safetensors.torch import save_file

import weightwire as ww
from tests.release.recorded.common import MODEL, as_text, load
from tests.support.files import write_files
from tests.support.quirks import Fused
from tests.support.toy_engine import ToyEngine, weights_for
from weightwire.integrations import fleet
from weightwire.integrations.engine.control import Control
from weightwire.integrations.engine.options import Options
from weightwire.integrations.engine.rank import Rank

KINDS = (Fused,)


@contextmanager
def running_rank():
    """Yields the `Control` of a rank at step 1, for which step 2 and an adapter are published."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        ww.serve() as server,
        ww.connect(server.address, name="trainer") as trainer,
        mock.patch.dict(os.environ, WEIGHTWIRE_SERVER=server.address, WEIGHTWIRE_NAME="engine"),
        mock.patch.dict(
            os.environ, WEIGHTWIRE_CACHE_DIR=f"{scratch}/cache", WEIGHTWIRE_TIMEOUT="20"
        ),
    ):
        (folder := Path(scratch, "model")).mkdir()
        save_file(weights_for(KINDS, 0), folder / "model.safetensors")
        for number in (1, 2):
            trainer.publish(MODEL, f"step {number}", weights_for(KINDS, number))
        adapter = write_files(Path(scratch, "adapter"), {"adapter_config.json": b"{}"})
        save_file(weights_for(KINDS, 0), adapter / "adapter_model.safetensors")
        trainer.publish("adapter", "1", adapter)
        engine, options = ToyEngine(KINDS, folder), Options(MODEL, "step 1", str(folder))
        with closing(Rank(engine, options, {})) as rank:
            rank.start()
            rank.ready(with_code=False)
            rank._context.offers.wait()
            yield Control(rank)


def operate(url):
    (before,) = fleet.status(url)
    (after,) = fleet.update(url, MODEL, "step 2", abort=True, timeout=20)
    (adapted,) = fleet.update(url, "adapter", "1", lora="style", timeout=20)
    assert [(each.state, each.version) for each in (before, after)] == [
        ("serving", "step 1"),
        ("serving", "step 2"),
    ]
    assert adapted.ranks[0]["adapters"] == {"style": ["adapter", "1"]}


@contextmanager
def serving(answer):
    """Yields the URL of a server that gives the (status, JSON) of `answer(route, JSON)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(f"{self.command} {self.path}", json.loads(body or "null"))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Front:
    def __init__(self, control):
        self.control, self.paused = control, False


class VllmFront(Front):
    def __call__(self, route, body):
        if route == "POST /collective_rpc" and body["method"] == "weightwire":
            return 200, {"results": [self.control.answer(json.loads(body["args"][0]))]}
        if route == "POST /collective_rpc":
            return 200, {"results": [["weightwire"]]}
        if route == "POST /update_weights":
            self.control.rank.apply(**body["update_info"])
        if route.startswith(("POST /pause", "POST /resume")):
            self.paused = route != "POST /resume"
        return 200, {"is_paused": self.paused} if route == "GET /is_paused" else {}


class SglangFront(Front):
    def __call__(self, route, body):
        if route == "POST /plugin_weight_update" and body["handler"] == "weightwire":
            answer = self.control.answer(body["payload"])
            answer |= {"paused": self.paused, "adapter_paths": {}}
            return 200, {"success": True, "message": json.dumps([answer])}
        if route.endswith("_generation"):
            self.paused = route == "POST /pause_generation"
        return 404 if route.startswith("GET") else 200, {}


FRONTS = {"vLLM": VllmFront, "SGLang": SglangFront}


def routes():
    return {
        name: list(dict.fromkeys(c["route"].split()[1].partition("?")[0] for c in calls if _ok(c)))
        for name, calls in load("engines").items()
    }


def record(path):
    def noting(route, body):
        status, reply = front(route, body)
        call = {"route": route, "body": body, "status": status, "reply": reply}
        if "poll" not in str(body) or call != calls[-1]:
            calls.append(call)
        return status, reply

    recordings = {}
    for name, kind in FRONTS.items():
        with running_rank() as control, serving(noting) as url:
            front, calls = kind(control), recordings.setdefault(name, [])
            operate(url)
            cache = os.environ["WEIGHTWIRE_CACHE_DIR"]
        recordings[name] = json.loads(json.dumps(calls).replace(cache, "/cache"))
    path.write_text(as_text(recordings))


def _ok(call):
    return call["status"] == 200
