"""A Hugging Face Hub on loopback. Like the real one, it sends large files to another host."""

import hashlib
import json
import re
import uuid
from contextlib import contextmanager
from urllib.parse import unquote

from tests.support.front import Front, reply

TOKEN = "hf_right"
_PAGE = 400
_LARGE = 1000


def _ranged(request, body, headers):
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return reply(200, headers, body)
    start, end = int(span[1]), min(int(span[2] or len(body)) + 1, len(body))
    extent = {"Content-Range": f"bytes {start}-{end - 1}/{len(body)}"}
    return reply(206, headers | extent, body[start:end])


class Cdn(Front):
    def __init__(self):
        super().__init__("")
        self.blobs, self.signature, self.saw_a_token = {}, "first", False

    @contextmanager
    def answer(self, request):
        self.saw_a_token |= "Authorization" in request.headers
        if request.query.get("signature") != self.signature:
            yield reply(403)
        else:
            yield _ranged(request, self.blobs[request.path.split("/")[1]], {})


class Hub(Front):
    """A model whose name ends in "gated" or "private" needs `TOKEN`."""

    kind = "hub"
    git_hash = "sha1"

    def __init__(self):
        self.front = Cdn()  # Where the weights come from.
        super().__init__("")
        self._models, self._hashes = {}, {}

    def env(self, home):
        """For a client with its cache there."""
        places = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home)}
        return places | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": ""}

    @property
    def api_calls(self):
        return [path for _, path, _ in self.requests if path.startswith("/api/")]

    def push(self, folder, model="org/model", branch="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = self._blob_id(uuid.uuid4().bytes)
        self._hashes[commit] = {name: self._entry(name, body) for name, body in files.items()}
        self._models.setdefault(model, {}).update(dict.fromkeys((commit, branch), (commit, files)))
        return commit

    def put(self, folder, uri=None):
        model = uri.removeprefix("hf://") if uri else f"org/{uuid.uuid4().hex}"
        self.push(folder, model)
        return f"hf://{model}"

    def stop(self):
        super().stop()
        self.front.stop()

    @contextmanager
    def answer(self, request):
        yield self._route(request)

    def _blob_id(self, body):
        return hashlib.new(self.git_hash, b"blob %d\0" % len(body) + body).hexdigest()

    def _entry(self, name, body):
        entry = {"type": "file", "path": name, "size": len(body), "oid": self._blob_id(body)}
        if len(body) > _LARGE and not name.endswith(".json"):
            self.front.blobs[sha256 := hashlib.sha256(body).hexdigest()] = body
            entry["lfs"] = {"oid": sha256, "size": len(body), "pointerSize": 130}
        return entry

    def _route(self, request):
        path = request.target.partition("?")[0]
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(revision|tree)/([^/]+)", path)
        route = api or re.fullmatch(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", TOKEN):
            return reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if (
            not route
            or route[1] not in self._models
            or (route[1].endswith("private") and not token)
        ):
            return reply(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        shut_out = route[1].endswith("gated") and not token
        if shut_out and not api:
            return reply(401, {"X-Error-Code": "GatedRepo"})
        if (found := self._models[route[1]].get(unquote(route[3]))) is None:
            return reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if route[2] == "revision":
            return reply(200, {}, json.dumps({"id": route[1], "sha": commit}).encode())
        if route[2] == "tree":
            return self._tree(request, path, list(self._hashes[commit].values()), shut_out)
        headers, name = {"X-Repo-Commit": commit}, unquote(route[4])
        if name not in files:
            return reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        if large := self._hashes[commit][name].get("lfs"):
            location = (
                f"{self.front.url}/{large['oid']}/{route[4]}?signature={self.front.signature}"
            )
            linked = {"X-Linked-Etag": f'"{large["oid"]}"', "X-Linked-Size": large["size"]}
            return reply(302, headers | linked | {"Location": location})
        return _ranged(request, files[name], headers | {"ETag": f'"{self._blob_id(files[name])}"'})

    def _tree(self, request, path, entries, shut_out):
        start, headers = int(request.query.get("cursor", 0)), {}
        if start + _PAGE < len(entries):
            following = f"{self.url}{path}?recursive=true&cursor={start + _PAGE}"
            headers["Link"] = f'<{following}>; rel="next"'
        page = entries[start : start + _PAGE]
        if shut_out:
            page = [e | {"lfs": e["lfs"] | {"oid": "*" * 64}} if "lfs" in e else e for e in page]
        return reply(200, headers, json.dumps(page).encode())


def use_in_this_process(hub, home, monkeypatch):
    """The library reads its variables when it is imported, and only then."""
    from huggingface_hub import constants

    for name, value in hub.env(home).items():
        monkeypatch.setenv(name, value)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
