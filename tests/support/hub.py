"""A Hugging Face Hub on loopback, with the three routes that `huggingface_hub` uses to download."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.tensor_bytes_served = {}, None, 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def push(self, folder):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.main = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[self.main] = files
        return self.main

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^/]+)", path)
        route = api or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if route and route[1] == "org/gated":
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        if not route or route[1] != "org/model":
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = self.server.main if route[2] == "main" else route[2]
        if (files := self.server.commits.get(commit)) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if api:
            info = {"id": route[1], "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return self._reply(200, {}, json.dumps(info).encode())
        if (body := files.get(route[3])) is None:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        status, headers = 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        if self.command == "GET" and route[3].endswith(".safetensors"):
            self.server.tensor_bytes_served += len(body)
        return self._reply(status, headers, body)

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
