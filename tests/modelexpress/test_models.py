"""ModelService, through a bare gRPC client."""

import json
import os
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest

import weightwire as ww
from tests.modelexpress.support.servers import Calls, code_of, embedded
from tests.support.certificates import NAME as TLS_NAME
from tests.support.certificates import Authority
from tests.support.hub import use_in_this_process
from tests.support.waiting import eventually
from weightwire.modelexpress.protocol import model_pb2 as pb
from weightwire.modelexpress.protocol import services
from weightwire.modelexpress.server.models import service
from weightwire.protocol.routes import stubs
from weightwire.settings import Settings
from weightwire.storage.fetching.cache import Cache

MIB = 1 << 20
NAME, WEIGHTS = "org/model", "model.safetensors"
PINNED = {"model_name": NAME, "revision": "main"}


@pytest.fixture(autouse=True)
def _hub_of_this_process(hub, tmp_path, monkeypatch):
    use_in_this_process(hub, tmp_path / "hub", monkeypatch)


@pytest.fixture
def serve(tmp_path):
    """Coordinators that share one cache."""
    defaults = {"cache_dir": tmp_path / "cache", "timeout": 60, "stall_timeout": 30}
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(embedded(**defaults | settings))


@pytest.fixture
def cache(tmp_path):
    return Cache(Settings.gather({"cache_dir": tmp_path / "cache"}))


@pytest.fixture
def push(hub, tmp_path):
    """Returns the commit and its files."""

    def push(name=NAME, size=MIB + 7, files=None, **how):
        folder = tmp_path / os.urandom(8).hex()
        files = files or {"config.json": os.urandom(50), "empty": b"", WEIGHTS: os.urandom(size)}
        for path, data in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
        return hub.push(folder, name, **how), files

    return push


@contextmanager
def holding_back(front):
    """No reply leaves until the end. Yields an event that the first request sets."""
    asked, opened = threading.Event(), threading.Event()

    def hold_back(request):
        asked.set()
        opened.wait(60)

    front.fault = hold_back
    try:
        yield asked
    finally:
        opened.set()


@contextmanager
def slow_stream(calls, **fields):
    """With a window that never grows, the server cannot run far ahead of its reader."""
    with grpc.insecure_channel(calls.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        request = pb.ModelFilesRequest(**{"model_name": NAME} | fields)
        yield stubs(channel, services.MODEL)["StreamModelFiles"](request, timeout=60)


def ensure(calls, model_name=NAME, **fields):
    *earlier, last = calls.EnsureModelDownloaded(model_name=model_name, **fields)
    assert all(update.status == pb.DOWNLOADING for update in earlier)
    return last


def downloaded(calls, model_name=NAME, **fields):
    last = ensure(calls, model_name, **fields)
    assert last.status == pb.DOWNLOADED, last.message
    return last.resolved_revision


def listed(calls, model_name=NAME, **fields):
    reply = calls.ListModelFiles(model_name=model_name, **fields)
    sizes = {file.relative_path: file.size for file in reply.files}
    assert (reply.model_name, reply.total_size) == (model_name, sum(sizes.values()))
    assert len(sizes) == len(reply.files) > 0
    return sizes


def assembled(chunks):
    """The commit and the files, from a stream that keeps every rule of the stock client."""
    chunks, files, current = list(chunks), {}, None
    for chunk in chunks:
        if current is None:
            current = chunk.relative_path
            assert current not in files
            files[current] = bytearray()
        assert (chunk.relative_path, chunk.offset) == (current, len(files[current]))
        assert chunk.data or not chunk.total_size
        files[current] += chunk.data
        assert chunk.is_last_chunk == (len(files[current]) == chunk.total_size)
        assert chunk.is_last_file == (chunk is chunks[-1])
        current = None if chunk.is_last_chunk else current
    assert current is None
    return chunks[0].commit_hash, files


def streamed(calls, model_name=NAME, chunk_size=MIB, **fields):
    return assembled(calls.StreamModelFiles(model_name=model_name, chunk_size=chunk_size, **fields))


def failure(call, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(**fields))
    return caught.value.code().name, caught.value.details()


def all_calls(calls):
    return calls.EnsureModelDownloaded, calls.ListModelFiles, calls.StreamModelFiles


def folder_of(cache):
    ((entry, _),) = cache.survey()
    return entry.path


def in_use(cache):
    return [entry.model for entry, is_in_use in cache.survey() if is_in_use]


def flip(path, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def test_a_model_is_downloaded_listed_and_streamed(serve, push):
    (commit, files), calls = push(), serve()
    updates = list(calls.EnsureModelDownloaded(model_name=NAME))
    assert {update.status for update in updates[:-1]} == {pb.DOWNLOADING}
    assert updates[-1].status == pb.DOWNLOADED
    assert {(u.model_name, u.provider, u.resolved_revision) for u in updates} == {(NAME, 0, commit)}
    assert listed(calls) == {name: len(data) for name, data in files.items()}
    assert streamed(calls) == (commit, files)


def test_weights_can_be_left_out_and_some_files_always_are(serve, push, hub):
    weights = [f"a{e}" for e in (".bin", ".safetensors", ".h5", ".msgpack", ".ckpt.index")]
    weights += ["a.iop", "a.gas"]
    others = ["config.json", "a.bin.txt", "LICENSE", "[odd] *name?"]
    skipped = [".gitattributes", "README.md", "a.png", "b.JPG", "onnx/a.json", "onnx/b.bin"]
    push(files=dict.fromkeys([*weights, *others, *skipped], b"123"))
    downloaded(calls := serve(), ignore_weights=True)
    assert listed(calls, ignore_weights=True).keys() == {*others}
    assert streamed(calls, ignore_weights=True)[1].keys() == {*others}
    assert hub.bytes_served() == 3 * len(others)
    downloaded(calls)
    assert listed(calls).keys() == streamed(calls)[1].keys() == {*others, *weights}
    assert hub.bytes_served() == 3 * len(others + weights)


def test_chunks_have_the_size_that_is_asked_for_up_to_a_limit(serve, push):
    (commit, files), calls = push(size=4 * MIB), serve()
    downloaded(calls)
    sizes = {0: 32 << 10, MIB: MIB, 300_001: 300_001, MIB + 1: MIB + 1, 2**32 - 1: 2 * MIB}
    for asked, given in sizes.items():
        chunks = list(calls.StreamModelFiles(model_name=NAME, chunk_size=asked))
        assert {len(chunk.data) for chunk in chunks if not chunk.is_last_chunk} == {given}
        assert max(len(chunk.data) for chunk in chunks) == given
        assert assembled(chunks) == (commit, files)
    assert streamed(calls, chunk_size=1, ignore_weights=True)[1].keys() == files.keys() - {WEIGHTS}


def test_exactly_the_selected_files_come(serve, push):
    (_, files), calls = push(), serve()
    downloaded(calls)
    selector = {"paths": [WEIGHTS, "empty", WEIGHTS]}
    assert listed(calls, file_selector=selector) == {WEIGHTS: MIB + 7, "empty": 0}
    assert streamed(calls, file_selector=selector)[1] == {WEIGHTS: files[WEIGHTS], "empty": b""}
    for call in calls.ListModelFiles, calls.StreamModelFiles:
        code, why = failure(call, model_name=NAME, file_selector={"paths": ["empty", "absent"]})
        assert (code, "'absent'" in why) == ("NOT_FOUND", True)
        without = {"file_selector": selector, "ignore_weights": True}
        assert failure(call, model_name=NAME, **without)[0] == "NOT_FOUND"


def test_what_is_unknown_is_not_found(serve, push, hub, cache):
    push()
    push("org/gated")
    calls = serve()
    for call in calls.ListModelFiles, calls.StreamModelFiles:
        code, why = failure(call, model_name=NAME)
        assert (code, "EnsureModelDownloaded" in why) == ("NOT_FOUND", True)
    assert not hub.requests
    for call in all_calls(calls):
        assert failure(call, model_name="org/absent")[0] == "NOT_FOUND"
        for revision in "absent", "f" * 40:
            assert failure(call, model_name=NAME, revision=revision)[0] == "NOT_FOUND"
    assert not cache.survey()
    last = ensure(calls, "org/gated")  # The Hub lists it to anyone.
    assert (last.status, "HF_TOKEN" in last.message) == (pb.ERROR, True)


def test_a_malformed_request_is_refused_and_changes_nothing(serve, hub, cache, tmp_path):
    (tmp_path / "secret").write_text("hidden")
    anywhere = ["", " ", str(tmp_path), "../x", "./x", "~", f"file://{tmp_path}", "é" * 100_000]
    anywhere += [f"{hub.url}/{NAME}", "az://bucket/a", "a\0b"]
    on_hub = ["a/b/c", "a/..", "a/b@main", "a/b/", " a/b", "a/b\n", "hf://a/b", "s3://bucket/a"]
    in_s3 = [NAME, "gs://bucket/a", "s3://", "s3:///a", "s3://b/../a", "s3://b/a//c", "s3://b/a\n"]
    in_s3 += ["s3://user@host:1/a", "s3://b/" + "a/" * 1000]
    requests = [{"model_name": name} for name in anywhere + on_hub]
    requests += [{"model_name": name, "provider": pb.S3} for name in anywhere + in_s3]
    requests += [{"model_name": n, "provider": pb.GCS} for n in (*anywhere, "s3://bucket/a")]
    requests += [{"model_name": NAME, "revision": r} for r in ("../x", "/x", "a\nb", "a" * 10_000)]
    requests += [{"model_name": NAME, "provider": provider} for provider in (pb.NGC, 4, -1)]
    requests += [{"model_name": "s3://bucket/a", "provider": pb.S3, "revision": "main"}]
    requests += [{"model_name": "gs://bucket/a", "provider": pb.GCS, "revision": "main"}]
    calls = serve()
    for call in all_calls(calls):
        for request in requests:
            assert failure(call, **request)[0] == "INVALID_ARGUMENT", request
        assert "cannot download from NGC" in failure(call, model_name=NAME, provider=pb.NGC)[1]
    for call in calls.ListModelFiles, calls.StreamModelFiles:
        for path in "../../secret", str(tmp_path / "secret"), "", "a//b", ".weightwire/journal":
            assert failure(call, **PINNED, file_selector={"paths": [path]})[0] == "INVALID_ARGUMENT"
    assert not hub.requests
    assert not cache.root.exists()


def test_a_folder_never_stands_in_for_a_model_of_its_name(serve, push, tmp_path, monkeypatch):
    (tmp_path / NAME).mkdir(parents=True)
    (tmp_path / NAME / "config.json").write_text("hidden")
    monkeypatch.chdir(tmp_path)
    for call in all_calls(calls := serve()):
        assert failure(call, model_name=NAME)[0] == failure(call, **PINNED)[0] == "NOT_FOUND"
    expected = push()
    downloaded(calls)
    assert streamed(calls) == expected


def test_revisions_resolve_to_commits_and_none_means_the_newest_snapshot(serve, push):
    old, tagged, calls = push(), push(branch="v1"), serve()
    assert downloaded(calls) == old[0]
    new = push()
    assert streamed(calls) == old
    assert downloaded(calls) == new[0]
    assert (
        downloaded(calls, revision=old[0]) == downloaded(calls, revision=old[0].upper()) == old[0]
    )
    assert streamed(calls, revision=old[0]) == old
    assert streamed(calls) == streamed(serve()) == new
    assert downloaded(calls, revision="v1") == tagged[0]
    assert streamed(calls) == streamed(calls, revision="v1") == tagged
    assert downloaded(calls) == new[0]
    assert streamed(calls) == new


def test_a_pinned_commit_that_is_lacking_is_downloaded_for_its_stream(serve, push, hub):
    (commit, files), calls = push(), serve()
    push()
    assert listed(calls, revision=commit).keys() == files.keys()
    assert hub.bytes_served() == hub.front.bytes_served() == 0
    assert streamed(calls, revision=commit) == (commit, files)


def test_without_the_hub_only_what_is_cached_is_served(serve, push, hub):
    whole, calls = push(), serve()
    downloaded(calls, revision=whole[0])  # So that no branch is remembered.
    hub.fault = lambda _: (400, {})
    assert downloaded(calls) == downloaded(calls, revision=whole[0]) == whole[0]
    for revision in "main", "f" * 40:
        code, _ = failure(calls.EnsureModelDownloaded, model_name=NAME, revision=revision)
        assert code == "NOT_FOUND"
    assert failure(calls.EnsureModelDownloaded, model_name="org/other")[0] == "NOT_FOUND"

    hub.reset()
    partial, _ = push()
    downloaded(calls, ignore_weights=True)
    hub.stop()
    calls = serve(stall_timeout=0.2)
    assert downloaded(calls, ignore_weights=True) == partial
    assert downloaded(calls, ignore_weights=True, revision="main") == partial
    assert downloaded(calls) == whole[0]
    assert streamed(calls) == whole


def test_a_hub_that_says_nothing_is_given_up(serve, push, hub, monkeypatch):
    (commit, _), calls = push(), serve()
    downloaded(calls)
    monkeypatch.setattr(service, "_RESOLVE_SECONDS", 0.1)
    with holding_back(hub):
        assert downloaded(calls) == commit
        assert failure(calls.EnsureModelDownloaded, model_name="org/other")[0] == "NOT_FOUND"


def test_the_hubs_own_cache_is_copied_and_not_downloaded(serve, push, hub, cache):
    expected, calls = push(), serve()
    with ww.connect(calls.address) as client:
        client.fetch(NAME, serve=False).release()
    hub.reset()
    hub.front.reset()
    downloaded(calls)
    assert streamed(calls) == expected
    assert hub.bytes_served() == hub.front.bytes_served() == 0
    assert (folder_of(cache) / WEIGHTS).read_bytes() == expected[1][WEIGHTS]


def test_offline_a_hub_cache_with_no_list_serves_only_a_checkpoint(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    root, commit, calls = tmp_path / "hub/models--org--model", "a" * 40, serve()
    for path, data in ("refs/main", commit), (f"snapshots/{commit}/config.json", "{}"):
        (root / path).parent.mkdir(parents=True)
        (root / path).write_text(data)
    assert failure(calls.EnsureModelDownloaded, model_name=NAME)[0] == "NOT_FOUND"
    (root / "snapshots" / commit / WEIGHTS).write_bytes(b"123")
    assert downloaded(calls) == commit
    assert streamed(calls, revision=commit) == (commit, {"config.json": b"{}", WEIGHTS: b"123"})


def test_a_peer_that_has_the_files_supplies_them(serve, push, hub, tmp_path):
    expected, calls = push(), serve()
    with ww.connect(calls.address) as client, client.fetch(NAME, tmp_path / "peer"):
        hub.front.reset()
        downloaded(calls)
    assert streamed(calls) == expected
    assert hub.front.bytes_served() == 0


def test_a_download_that_failed_is_tried_again(serve, push, hub):
    expected, calls = push(), serve()
    hub.front.fault = lambda _: (403, {})
    last = ensure(calls)
    assert (last.status, "403" in last.message) == (pb.ERROR, True)
    assert failure(calls.StreamModelFiles, **PINNED)[0] == "UNAVAILABLE"
    hub.front.reset()
    downloaded(calls)
    assert streamed(calls) == expected


def test_no_file_is_downloaded_twice_by_many_clients_of_two_coordinators(serve, push, hub):
    both = serve(), serve()

    def flow(name, calls, ignore_weights):
        downloaded(calls, name, ignore_weights=ignore_weights)
        return streamed(calls, name, ignore_weights=ignore_weights)[1]

    for seed in range(10):
        _, files = push(name := f"org/model{seed}")
        hub.reset()
        hub.front.reset()
        asks = [(calls, ignores) for calls in both for ignores in (True, False, False)]
        random.Random(seed).shuffle(asks)
        with ThreadPoolExecutor(len(asks)) as pool:
            results = [(pool.submit(flow, name, *ask), ask[1]) for ask in asks]
        for result, ignores in results:
            assert result.result() == {
                n: d for n, d in files.items() if n != WEIGHTS or not ignores
            }
        assert (hub.bytes_served(), hub.front.bytes_served()) == (50, MIB + 7)


def test_a_download_outlives_its_first_client_and_delays_no_other_file(serve, push, hub):
    calls, other = serve(), serve()
    for number in range(10):
        expected = push(name := f"org/model{number}")
        hub.front.reset()
        with holding_back(hub.front) as asked:
            first = calls.EnsureModelDownloaded(model_name=name)
            while not asked.is_set():
                assert next(first).status == pb.DOWNLOADING
                asked.wait(0.2)
            second = calls.EnsureModelDownloaded(model_name=name)
            assert next(second).status == pb.DOWNLOADING
            first.cancel()
            for each in calls, other:
                downloaded(each, name, ignore_weights=True)
                assert streamed(each, name, ignore_weights=True)[1].keys() == {
                    "config.json",
                    "empty",
                }
        assert list(second)[-1].status == pb.DOWNLOADED
        assert streamed(calls, name) == expected
        assert hub.front.bytes_served() == MIB + 7


def test_a_coordinator_that_stops_ends_its_downloads(serve, push, hub, cache):
    expected = push()
    with holding_back(hub.front) as asked, ThreadPoolExecutor(1) as pool:
        with embedded(cache_dir=cache.root) as calls:
            watcher = Calls(calls.address)
            waiting = pool.submit(failure, watcher.EnsureModelDownloaded, model_name=NAME)
            assert asked.wait(60)
        with watcher:
            assert waiting.result()[0] in ("UNAVAILABLE", "CANCELLED")
        eventually(lambda: not in_use(cache))
    downloaded(calls := serve())
    assert streamed(calls) == expected


def test_the_cache_evicts_within_its_limit_but_never_under_a_stream(serve, push, cache):
    expected, calls = push(size=8 * MIB), serve(cache_bytes=9 * MIB)
    push("org/other", size=2 * MIB)
    downloaded(calls)
    with slow_stream(calls, chunk_size=MIB) as chunks:
        first = next(chunks)
        last = ensure(calls, "org/other")
        assert (last.status, "cache_bytes" in last.message) == (pb.ERROR, True)
        assert assembled([first, *chunks]) == expected
    downloaded(calls, "org/other")
    assert [entry.model for entry, _ in cache.survey()] == ["org/other"]
    assert failure(calls.ListModelFiles, model_name=NAME)[0] == "NOT_FOUND"
    assert streamed(calls, revision=expected[0]) == expected


def test_a_reader_that_stalls_costs_a_few_chunks_and_only_for_a_while(serve, push, cache):
    push(size=32 * MIB)
    downloaded(calls := serve())
    with slow_stream(calls) as chunks:
        next(chunks)
        assert in_use(cache) == [NAME]
    eventually(lambda: not in_use(cache))

    impatient = serve(timeout=0.3)
    tracemalloc.start()
    try:
        with slow_stream(impatient, chunk_size=100 * MIB) as chunks:
            next(chunks)
            eventually(lambda: not in_use(cache))
            assert tracemalloc.get_traced_memory()[1] < 16 * MIB
            assert failure(lambda: chunks)[0] == "DEADLINE_EXCEEDED"
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: flip(path, 2 * MIB + 5),
        lambda path: os.truncate(path, MIB),
        lambda path: os.truncate(path, 4 * MIB),
        os.remove,
        lambda path: (os.remove(path), os.symlink(path.with_name("config.json"), path)),
        lambda path: os.remove(path.parent / ".weightwire/journal"),
    ],
    ids=["flipped", "shorter", "longer", "removed", "linked", "no journal"],
)
def test_a_damaged_file_is_downloaded_again(serve, push, cache, harm):
    expected = push(size=3 * MIB)
    downloaded(calls := serve())
    harm(folder_of(cache) / WEIGHTS)
    assert streamed(calls, chunk_size=300_001) == expected
    assert (folder_of(cache) / WEIGHTS).read_bytes() == expected[1][WEIGHTS]


def test_a_file_that_is_cut_under_its_stream_still_arrives(serve, push, cache):
    expected = push(size=8 * MIB)
    downloaded(calls := serve())
    with slow_stream(calls, chunk_size=MIB, file_selector={"paths": [WEIGHTS]}) as chunks:
        first = next(chunks)
        os.truncate(folder_of(cache) / WEIGHTS, 10)
        assert assembled([first, *chunks])[1] == {WEIGHTS: expected[1][WEIGHTS]}


def test_damage_that_cannot_be_mended_ends_the_stream_before_a_wrong_byte(serve, push, hub, cache):
    _, files = push(size=3 * MIB)
    downloaded(calls := serve())
    flip(folder_of(cache) / WEIGHTS, 2 * MIB + 5)
    hub.front.fault, received = (lambda _: (403, {})), bytearray()
    with pytest.raises(grpc.RpcError) as caught:
        for chunk in calls.StreamModelFiles(model_name=NAME, file_selector={"paths": [WEIGHTS]}):
            received += chunk.data
    assert caught.value.code() == grpc.StatusCode.DATA_LOSS
    assert "has changed since it was downloaded" in caught.value.details()
    assert files[WEIGHTS].startswith(received)


def test_a_record_that_is_unusable_is_written_again(serve, push, cache):
    expected, calls = push(), serve()
    downloaded(calls)
    saved = json.loads((path := folder_of(cache) / ".weightwire/modelexpress.json").read_bytes())
    path.write_text(json.dumps(saved | {"added": "later"}))
    assert streamed(calls) == expected
    damages = {"format": "x"}, {"files": {"../x": 1}}
    for text in "", "[]", *(json.dumps(saved | damage) for damage in damages):
        path.write_text(text)
        assert failure(calls.ListModelFiles, model_name=NAME)[0] == "NOT_FOUND"
        downloaded(calls, revision=expected[0])
        assert listed(calls).keys() == expected[1].keys()


def test_a_cache_that_cannot_be_used_is_named(serve, push, cache):
    push()
    cache.root.write_text("a file")
    last = ensure(calls := serve())
    assert (last.status, "cache_dir" in last.message) == (pb.ERROR, True)
    code, why = failure(calls.StreamModelFiles, **PINNED)
    assert (code, "cache_dir" in why) == ("UNAVAILABLE", True)


def test_deleting_always_succeeds_and_keeps_the_files(serve, push, hub):
    expected, calls = push(), serve()
    downloaded(calls)
    for name, provider in (NAME, 0), (NAME, 0), ("org/absent", pb.NGC), ("", 9):
        assert calls.DeleteModel(model_name=name, provider=provider).success
    downloaded(calls)
    assert streamed(calls) == expected
    assert hub.front.bytes_served() == MIB + 7


def test_every_call_needs_the_token(serve, push, hub):
    expected, calls = push(), serve(token="secret")
    for call in all_calls(calls):
        assert failure(call, **PINNED)[0] == "UNAUTHENTICATED"
    assert code_of(calls.DeleteModel, model_name=NAME) == "UNAUTHENTICATED"
    assert not hub.requests
    calls.headers = [("authorization", "bearer secret")]
    downloaded(calls)
    assert streamed(calls) == expected


def test_only_the_operators_origins_are_read_even_from_the_cache(serve, push, hub):
    expected = push()
    for other in ("org2/model", "other/org"):
        push(other)
        downloaded(serve(), other)
    hub.requests.clear()
    calls = serve(origins="hf://org/*,s3://bucket/models/*")
    buckets = ["s3://bucket/models2/a", "s3://bucket/models", "s3://bucket.other/models/a"]
    requests = [{"model_name": "org2/model"}, {"model_name": "other/org"}]
    requests += [{"model_name": name, "provider": pb.S3} for name in buckets]
    requests += [{"model_name": "gs://bucket/models/a", "provider": pb.GCS}]
    for call in all_calls(calls):
        for request in requests:
            code, details = failure(call, **request)
            assert code == "PERMISSION_DENIED" and "`origins`" in details, request
    assert not hub.requests
    downloaded(calls)
    assert streamed(calls) == expected


@pytest.mark.parametrize("trusts_itself", [True, False])
def test_files_are_served_over_tls(serve, push, tmp_path, trusts_itself):
    (commit, files), ca = push(), Authority(tmp_path)
    settings = ca.settings(mutual=True) | {"tls_name": TLS_NAME} if trusts_itself else ca.issue()
    plain = serve(**settings)
    assert code_of(plain.ListModelFiles, model_name=NAME) == "UNAVAILABLE"
    cert, key = (Path(path).read_bytes() for path in ca.issue().values())
    credentials = grpc.ssl_channel_credentials(Path(ca.path).read_bytes(), key, cert)
    with Calls(plain.address, credentials=credentials) as calls:
        assert downloaded(calls) == commit
        assert streamed(calls) == (commit, files)
