"""A model's files from `weightwire serve`: to the unmodified client, and from object stores."""

import os
from pathlib import Path

import pytest

from tests.modelexpress.support.servers import Calls, Served, code_of
from tests.support import stores
from weightwire.modelexpress.protocol import model_pb2 as pb

NAME = "org/model"


def make_model(folder):
    small = {"config.json": os.urandom(40), "tokenizer.model": os.urandom(5000), "empty.txt": b""}
    weights = {"a.safetensors": os.urandom(2 << 20), "b.safetensors": os.urandom((1 << 20) + 3)}
    folder.mkdir()
    for name, data in (small | weights | {"README.md": b"Hello"}).items():
        (folder / name).write_bytes(data)
    return small, weights


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_the_stock_client_installs_a_model_with_a_token_and_across_a_restart(stock, hub, tmp_path):
    small, weights = make_model(tmp_path / "old")
    commit = hub.push(tmp_path / "old")
    (token := tmp_path / "token").write_text("secret\n")
    client = stock("stock_files:Files", env={"MX_AUTH_TOKEN_PATH": str(token)})
    env = hub.env(tmp_path / "hub") | {"WEIGHTWIRE_CACHE_DIR": str(tmp_path / "cache")}

    with Served(**env, WEIGHTWIRE_TOKEN="secret") as server:

        def install(cache, between=lambda: None, **how):
            where = server.address, str(tmp_path / cache), NAME
            folder = client.call("metadata", *where, **how)
            first = contents(folder)
            between()
            client.call("weights", *where, folder)
            assert folder.startswith(f"{tmp_path / cache}/models--org--model/snapshots/")
            return Path(folder).name, first, contents(folder)

        def restart_and_move_the_branch():
            assert hub.front.bytes_served(".safetensors") == 0
            server.restart()
            make_model(tmp_path / "new")
            hub.push(tmp_path / "new")

        expected = commit, small, small | weights
        assert install("first", restart_and_move_the_branch) == expected
        assert install("pinned", requested_revision=commit) == expected
        assert hub.bytes_served() + hub.front.bytes_served() == sum(map(len, expected[2].values()))

        newest = install("newest")
        assert newest[2] | {"README.md": b"Hello"} == contents(tmp_path / "new")
        hub.fault = lambda _: (400, {})
        server.restart()
        assert install("with no hub") == newest

        with Calls(server.address) as stranger:
            assert code_of(stranger.ListModelFiles, model_name=NAME) == "UNAUTHENTICATED"


@pytest.mark.parametrize(("start", "provider"), [(stores.minio, pb.S3), (stores.gcs, pb.GCS)])
def test_a_prefix_of_an_object_store_is_served_whole(start, provider, tmp_path):
    small = {"config.json": b"{}", "README.md": b"Hello", "sub/empty": b""}
    files = small | {"sub/model.safetensors": os.urandom((1 << 20) + 3)}
    with (
        start() as store,
        Served(**store.env, WEIGHTWIRE_CACHE_DIR=str(tmp_path)) as server,
        Calls(server.address) as calls,
    ):

        def flow(**how):
            last = list(calls.EnsureModelDownloaded(**asked, **how))[-1]
            assert (last.status, last.provider) == (pb.DOWNLOADED, provider), last.message
            assert not last.HasField("resolved_revision")
            sizes = {f.relative_path: f.size for f in calls.ListModelFiles(**asked, **how).files}
            chunks, got = list(calls.StreamModelFiles(**asked, **how)), dict.fromkeys(sizes, b"")
            for chunk in chunks:
                got[chunk.relative_path] += chunk.data
            assert sizes == {name: len(data) for name, data in got.items()}
            return chunks[0].commit_hash, got

        asked = {"model_name": (uri := store.put_files(files)) + "/", "provider": provider}
        version, got = flow(ignore_weights=True)
        assert version
        assert got == small
        assert flow() == flow() == (version, files)
        assert store.front.bytes_served() == sum(map(len, files.values()))

        store.put_files(edit := {"config.json": b"[]"}, uri)
        newer, got = flow()
        assert newer != version
        assert got == files | edit
        store.front.fault = lambda _: (403, {})
        assert flow() == (newer, got)
        store.front.reset()
        absent = {"model_name": store.fresh_uri(), "provider": provider}
        assert code_of(lambda: list(calls.EnsureModelDownloaded(**absent))) == "NOT_FOUND"
