"""One suite of cases for a folder, the Hub, S3, Azure and Google's storage."""

import json
import os
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import weightwire as ww
from tests.support import layouts
from tests.support.files import read_files, some_bytes, write_checkpoint, write_files
from tests.support.hub import use_in_this_process
from tests.support.layouts import assert_same_bytes, blank_like
from tests.support.waiting import after_first_piece

INDEX = "model.safetensors.index.json"
REMOTE = ["hub", "minio", "azurite", "gcs"]
SMALL = layouts.plain(count=4, size=100)
FILES = {
    "config.json": b"{}",
    "empty": b"",
    "a b/modèle 100%+#?.bin": some_bytes(1_500_000),
    "a b/deeper/still/.hidden": b"x",
}

remote_only = pytest.mark.parametrize("origin", REMOTE, indirect=True)


class Folders:
    kind, front = "folder", None

    def __init__(self, root):
        self._root = root

    def put(self, folder, uri=None):
        target = uri or self._root / uuid.uuid4().hex
        return str(shutil.copytree(folder, target, dirs_exist_ok=True))


@pytest.fixture(params=["folder", *REMOTE])
def origin(request, use, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTWIRE_CACHE_DIR", str(tmp_path / "cache"))
    if request.param == "folder":
        return Folders(tmp_path / "origins")
    service = request.getfixturevalue(request.param)
    if request.param == "hub":
        use_in_this_process(service, tmp_path / "hub-cache", monkeypatch)
        return service
    return use(service)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def transports(holding):
    return [source.transport for source in holding.report.sources]


def test_a_checkpoint_equals_the_librarys_reading_of_it(connect, origin, source, tmp_path):
    tensors = layouts.oddities() | layouts.plain(count=3)
    del tensors["complex"]
    uri = origin.put(write_checkpoint(source, tensors, 3))
    expected = {k: v for file in source.glob("*.safetensors") for k, v in load_file(file).items()}
    first, second = connect().load(uri), connect().load(f"{uri}/", into := blank_like(expected))
    assert_same_bytes(first.tensors, expected)
    assert_same_bytes(into, expected)
    assert (transports(first), transports(second)) == (["storage"], ["local"])
    assert not any((tmp_path / cache).exists() for cache in ("cache", "hub-cache"))


def test_resolving_reads_headers_and_makes_storage_a_source(connect, origin, source):
    tensors = layouts.plain(count=4)
    info = connect().resolve(uri := origin.put(write_checkpoint(source, tensors, 2)))
    assert (info.nbytes, info.tensors["w3"]) == (8_000_000, ((500_000,), "float32"))
    assert origin.front is None or origin.front.bytes_served() < 50_000
    assert_same_bytes(connect().pull(info.model, info.version).tensors, tensors)
    assert_same_bytes(dict(connect().stream(info.model, info.version)), tensors)
    assert read_files(connect().fetch(uri, revision=info.version).path) == read_files(source)


@pytest.mark.parametrize("buffer_bytes", ["1MiB", "256MiB"])
def test_any_slice_and_cast_is_cut_from_it(connect, origin, source, buffer_bytes):
    whole = {"big": torch.randn(1500, 1000), "cube": torch.randn(30, 40, 50)}
    whole |= {f"small{n}": torch.randn(16, 64) for n in range(40)}
    boxes = {"big": (slice(100, 1400), slice(250, 500)), "cube": (slice(3, 9), slice(5, 30))}
    boxes |= {
        f"small{n}": (slice(4, 8),) if n % 2 else (slice(0, 16), slice(8, 24)) for n in range(40)
    }
    expected = {name: whole[name][box].bfloat16() for name, box in boxes.items()}
    into = blank_like(expected)
    offsets = {name: [*(s.start for s in box), 0, 0] for name, box in boxes.items()}
    shards = {n: ww.Shard(t, offsets[n][: t.ndim], whole[n].shape) for n, t in into.items()}
    uri = origin.put(write_checkpoint(source, whole, 2))
    connect(buffer_bytes=buffer_bytes).load(uri, shards, cast=True)
    assert_same_bytes(into, expected)
    assert origin.front is None or origin.front.bytes_served() < 1.2 * 6_400_000


@remote_only
def test_a_rank_reads_little_more_than_its_rows(connect, origin, source):
    whole = {f"w{n}": layouts.noise((512, 256), seed=n) for n in range(8)}
    into = {name: ww.Shard(torch.empty(128, 256), (256, 0), (512, 256)) for name in whole}
    report = connect().load(origin.put(write_checkpoint(source, whole)), into).report
    expected = {name: tensor[256:384] for name, tensor in whole.items()}
    assert_same_bytes({name: shard.tensor for name, shard in into.items()}, expected)
    assert report.nbytes <= origin.front.bytes_served() < 1.02 * report.nbytes


def test_a_checkpoint_as_people_leave_it_loads(connect, origin, source):
    write_checkpoint(source / "é 1", SMALL, 2)
    listed = json.loads((source / "é 1" / INDEX).read_text())["weight_map"]
    index = {"weight_map": {name: f"./é 1/{file}" for name, file in listed.items()}}
    text = json.dumps(index, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (source / INDEX).write_bytes(text.encode("utf-8-sig"))
    shutil.copy(
        write_checkpoint(source / "old", layouts.plain(1)) / "model.safetensors",
        source / "old.safetensors",
    )
    uri = origin.put(source)
    for name in ("", f"/{INDEX}", "/é 1"):
        assert_same_bytes(connect().load(uri + name, serve=False).tensors, SMALL)
    assert list(connect().load(f"{uri}/é 1/{listed['w0']}").tensors) == ["w0", "w2"]


def test_a_faulty_index_says_what_is_wrong(connect, origin, source):
    write_checkpoint(source, SMALL, 2)
    for file, error, message in [
        ("gone.safetensors", ww.NotFound, "lacks 'gone.safetensors', which its index names"),
        ("sub/gone.safetensors", ww.NotFound, "which its index names"),
        ("../model.safetensors", ww.InvalidInput, "points outside"),
        ("/etc/hostname", ww.InvalidInput, "points outside"),
    ]:
        (source / INDEX).write_text(json.dumps({"weight_map": {"w0": file}}))
        with pytest.raises(error, match=message):
            connect().load(origin.put(source))
        if error is ww.NotFound:
            with pytest.raises(error, match=message):
                connect().fetch(origin.put(source))
    with pytest.raises(ww.NotFound):
        connect().load(origin.put(source) + "/absent")


def test_a_file_replaced_at_the_same_size_is_a_new_version(connect, origin, source, tmp_path):
    uri, client = origin.put(write_checkpoint(source, SMALL)), connect()
    old = [client.load(uri), client.fetch(uri), client.fetch(uri, tmp_path / "to")]
    newer = layouts.plain(1, count=4, size=100)
    origin.put(write_checkpoint(source, newer), uri)
    new = [client.load(uri), client.fetch(uri), client.fetch(uri, tmp_path / "to")]
    assert all(before.version != after.version for before, after in zip(old, new, strict=True))
    assert_same_bytes(new[0].tensors, newer)
    assert read_files(new[1].path) == read_files(tmp_path / "to") == read_files(source)


@pytest.mark.parametrize("origin", ["folder", "minio", "azurite", "gcs"], indirect=True)
@pytest.mark.parametrize("verb", ["load", "fetch"])
def test_a_change_in_mid_read_is_an_error(connect, origin, source, tmp_path, verb):
    """The Hub has no such case: a commit's files never change."""
    uri = origin.put(write_checkpoint(source, layouts.plain(count=8)))
    write_checkpoint(source, layouts.plain(1, count=8))
    client = connect(buffer_bytes="2MiB", storage_connections=2)
    with (
        after_first_piece(lambda: origin.put(source, uri)),
        pytest.raises(ww.TransferFailed, match="changed while it was read"),
    ):
        client.load(uri) if verb == "load" else client.fetch(uri, tmp_path / "to")
    assert read_files(tmp_path / "to") == {}


def test_files_arrive_once_and_then_come_from_peers(connect, origin, source, tmp_path):
    uri, total = origin.put(write_files(source, FILES)), sum(map(len, FILES.values()))
    first = connect().fetch(uri, tmp_path / "first")
    again = connect().fetch(uri, tmp_path / "first")
    second = connect().fetch(uri, tmp_path / "second")
    assert read_files(first.path) == read_files(second.path) == FILES
    assert [each.report.wire_bytes for each in (first, again, second)] == [total, 0, total]
    assert (transports(first), transports(second)) == (["storage"], ["local"])
    assert origin.front is None or origin.front.bytes_served() <= total
    assert second.tensors["empty"] == tmp_path / "second/empty"


def test_patterns_choose_the_files(connect, origin, source, tmp_path):
    uri, client = origin.put(write_files(source, FILES)), connect()
    holding = client.fetch(uri, tmp_path / "to", include=["*.json", "a b/"], exclude="*.bin")
    assert sorted(read_files(holding.path)) == ["a b/deeper/still/.hidden", "config.json"]
    assert connect().fetch(uri, tmp_path / "to").report.wire_bytes == 1_500_000
    assert read_files(client.fetch(f"{uri}/config.json", tmp_path / "one").path) == {
        "config.json": b"{}"
    }
    with pytest.raises(ww.NotFound, match=r"No file of .* is left by include"):
        client.fetch(uri, tmp_path / "to", include="*.gguf")


def test_over_a_thousand_files_all_arrive(connect, origin, source, tmp_path):
    many = {f"{n:04}.txt": b"%d" % n for n in range(1005)}
    uri = origin.put(write_checkpoint(write_files(source, many), SMALL))
    assert_same_bytes(connect().load(uri).tensors, SMALL)  # Its name sorts onto the second page.
    assert read_files(connect().fetch(uri, tmp_path / "to").path) == read_files(source)


@remote_only
def test_throttling_errors_and_broken_replies_are_outlasted(connect, origin, source):
    tensors = layouts.plain(count=4)
    uri = origin.put(write_checkpoint(source, tensors))
    faults, told = (
        ["stall", "cut", (500, {}), None, "cut", (503, {}), (429, {"Retry-After": 1})],
        [],
    )

    def fault(request):
        if request.path.endswith(".safetensors") and request.method == "GET":
            told.append(time.monotonic())
            return faults.pop() if faults else None

    origin.front.fault = fault
    assert_same_bytes(connect(stall_timeout=0.5).load(uri).tensors, tensors)
    assert not faults
    assert told[1] - told[0] >= 1


@remote_only
def test_an_origin_that_never_recovers_is_named_at_the_deadline(connect, origin, source):
    uri = origin.put(write_checkpoint(source, layouts.plain(count=8)))
    with (
        after_first_piece(lambda: setattr(origin.front, "fault", lambda _: (503, {}))),
        pytest.raises(ww.TransferFailed, match=r"model\.safetensors.* answers 503"),
    ):
        connect(buffer_bytes="2MiB", storage_connections=2).load(uri, timeout=1)


@pytest.mark.parametrize("origin", ["minio", "azurite", "gcs"], indirect=True)
def test_a_wrong_credential_and_a_missing_bucket_say_so(connect, origin, source, use, tmp_path):
    uri = origin.put(write_checkpoint(source, SMALL))
    for verb in (connect().load, connect().fetch):
        use(origin)
        with pytest.raises(ww.NotFound, match="'absent' does not exist"):
            verb(origin.fresh_uri("absent"))
        use(origin, **origin.wrong_credential)
        with pytest.raises(ww.Unauthorized, match="give one that may list and read it"):
            verb(uri)


def test_readers_that_start_together_read_it_once(connect, origin, source):
    tensors = layouts.plain(count=12)
    uri, clients = origin.put(write_checkpoint(source, tensors, 2)), [connect() for _ in range(6)]
    if origin.front is not None:
        origin.front.rate = 20e6
    with ThreadPoolExecutor(len(clients)) as pool:
        holdings = list(pool.map(lambda client: client.load(uri), clients))
    for holding in holdings:
        assert_same_bytes(holding.tensors, tensors)
    if origin.front is None:
        assert sum("storage" in transports(holding) for holding in holdings) == 1
    else:
        size = sum(map(os.path.getsize, source.iterdir()))
        assert origin.front.bytes_served() < 1.05 * size
