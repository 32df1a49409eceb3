"""The names of checkpoints, the clouds' variables, and what servers answer. Nothing is dialled."""

import os
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np

from tests.reliability.fuzz.base import Target, each, target, variables
from tests.reliability.fuzz.targets.layouts import runs_of
from tests.support.canned import answering, dumped, http_reply
from weightwire import storage
from weightwire.errors import WeightwireError
from weightwire.storage.base import File
from weightwire.storage.http import proxies
from weightwire.storage.hub import address as hub_address
from weightwire.storage.hub.api import HubApi
from weightwire.storage.names import Choice, catalog_of_files, is_safe
from weightwire.storage.objects import place as objects
from weightwire.storage.objects import refusals
from weightwire.storage.objects.clouds.azure import Azure
from weightwire.storage.objects.clouds.google import Google
from weightwire.storage.retrier import Retrier

_COMMIT = "c" * 40


@target
def storage_uri():
    def check(data):
        scheme, _, rest = (text := os.fsdecode(data)).partition("://")
        if scheme in objects.SCHEMES:
            assert ".." not in objects.split_uri(text)[2].split("/")
        elif scheme == "hf" or (page := hub_address.page_path(text)) is not None:
            named = hub_address.parse(
                rest if scheme == "hf" else page, None, is_page=scheme != "hf"
            )
            assert not {"", ".", ".."} & {*named.model.split("/"), *named.revision.split("/")}
        else:
            hub_address.is_bare_name(text)
            assert b"\0" not in os.fsencode(storage.local_path(text, "a folder"))

    uris = ["s3://bucket/a/b", "abfss://c@a.dfs.core.windows.net/m", "hf://org/m@refs/pr/1/sub"]
    uris += ["https://huggingface.co/org/m/tree/v%2F1/sub?x", "file://localhost/a%20b", "~/m@1"]
    return Target(check, each(*uris))


@target
def file_names():
    def check(pattern, *names):
        catalog = catalog_of_files((os.fsdecode(name), 1) for name in set(names))
        choice = Choice.checked(None, os.fsdecode(pattern))
        choice.may_take_from("sub")
        for name in choice.of(catalog, "'it'").names:
            assert os.path.normpath(f"/to/{name}") == f"/to/{name}" and is_safe(name)

    return Target(
        check, [(b"*.[bp]in", b"config.json", b"sub/model.safetensors")], is_sequence=True
    )


@target
def cloud_variables():
    def check(connection, authority, emulator, proxy, exempt, failure):
        with variables(http_proxy=proxy, no_proxy=exempt), suppress(WeightwireError):
            if found := proxies.proxy_for(urlsplit("http://10.0.0.1:9000/bucket")):
                proxies.proxy_headers(found)
        with variables(STORAGE_EMULATOR_HOST=emulator), suppress(WeightwireError):
            assert Google("bucket").plain_url("a b").isascii()
        with variables(AZURE_STORAGE_CONNECTION_STRING=connection):
            cloud = Azure(os.fsdecode(authority))
        assert cloud.plain_url("a b").isascii()
        error = refusals.translate(failure.decode(errors="replace"), cloud, "az://c")
        if isinstance(error, refusals.Refused):
            refusals.explain(error, cloud, "'it'")

    connection = b"AccountName=a;SharedAccessSignature=sig=x%3D;BlobEndpoint=http://[::1]:9/a"
    proxy, exempt = b"http://user:p%40ss@proxy:3128", b"localhost,.example,192.168.0.0/16"
    failures = b"non-2xx status code: 403 <Code>Bad</Code>", b"request failed for key k (code: 404)"
    seed = connection, b"c@a.dfs.core.windows.net", b"localhost:9", proxy, exempt
    return Target(check, [(*seed, failure) for failure in failures])


def _hub():
    api = HubApi("org/m")
    api.endpoint, api.offline = "http://hub.invalid", False
    return api


@target
def hub_answers():
    _hub()

    def check(head, revision_head, revision, tree_head, tree):
        replies = http_reply(head, b""), http_reply(revision_head, revision)
        with answering(*replies):
            assert hub_address.COMMIT.fullmatch(_hub().commit_of("main", Retrier(0, 1)))
        with answering(http_reply(tree_head, tree), http_reply(ok, b"[]")):
            listed = _hub().tree(_COMMIT, Retrier(0, 1))
        catalog_of_files((name, entry["size"]) for name, entry in listed.items())

    ok, large = b"HTTP/1.1 200 OK", {"lfs": {"oid": "a" * 64, "size": 9}, "xetHash": "b" * 64}
    tree = [
        {"type": "file", "path": "a", "size": 9, "oid": _COMMIT, **large},
        {"type": "directory"},
    ]
    link = b'\r\nLink: <http://hub.invalid/tree?cursor=1>; rel="next"'
    rest = ok, dumped({"sha": _COMMIT}), ok + link, dumped(tree)
    heads = ok + b"\r\nX-Repo-Commit: " + _COMMIT.encode(), b"HTTP/1.1 404 X\r\nX-Error-Code: Y"
    return Target(check, [(head, *rest) for head in heads])


@target
def range_answers():
    _hub()

    def check(first, second, body):
        memory, file = np.zeros(24, dtype=np.uint8), File("a", 8, "tag")
        replies = http_reply(first, b""), http_reply(second, body)
        try:
            with (
                answering(*replies),
                _hub().reading(_COMMIT, "a", file, 0, 8, Retrier(0, 1)) as read,
            ):
                read(runs_of(memory[8:16]))
        except WeightwireError as error:
            if b"429" not in first:  # That seed is sound, though it is a refusal.
                raise error
        finally:
            assert not (memory[:8].any() or memory[16:].any())

    moved, data = b"HTTP/1.1 302 Found\r\nLocation: http://cdn.invalid:81/a?sig=1", b"12345678"
    later = b"HTTP/1.1 429 X\r\nRetry-After: Wed, 21 Oct 2015 07:28:00 GMT\r\nRateLimit: a;t=5"
    part = b"HTTP/1.1 206 Partial\r\nContent-Range: bytes 0-7/8"
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked", b"8\r\n" + data + b"\r\n0\r\n\r\n"
    return Target(check, [(moved, part, data), (moved, *chunked), (later, part, data)])
