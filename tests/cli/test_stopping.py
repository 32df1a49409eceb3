"""SIGTERM, as Kubernetes sends it, to real `serve` and `seed` processes."""

import os
import threading
from contextlib import ExitStack, contextmanager

import grpc
import pytest

import weightwire as ww
from tests.modelexpress.support.servers import Calls, code_of, embedded
from tests.support import layouts
from tests.support.commands import assert_one_sentence, run, started, when_ready
from tests.support.dialling import FOREVER, held_in_mid_pull, in_background
from tests.support.files import write_checkpoint, write_files
from tests.support.hub import use_in_this_process
from tests.support.layouts import assert_same_bytes
from tests.support.waiting import eventually
from tests.support.web import get
from weightwire.addresses import parse_address
from weightwire.modelexpress.protocol import model_pb2, services
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.directory_client import SERVICE
from weightwire.protocol.link import MAX_WATCH_SECONDS
from weightwire.protocol.routes import stubs

GRACE_SECONDS = 30  # Kubernetes' default.
SERVE = ("serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
WEIGHTS = layouts.plain(count=8)
SMALL_PIECES = {"transport": "tcp", "buffer_bytes": "2MiB", "timeout": 1, "stall_timeout": FOREVER}


@pytest.fixture
def env(hub, tmp_path):
    return hub.env(tmp_path / "hub") | {"WEIGHTWIRE_CACHE_DIR": str(tmp_path / "cache")}


@contextmanager
def in_mid_stream(address, hub, folder):
    """Yields a file's bytes, and a function that reads the stream of it to its end."""
    hub.push(write_files(folder, {"file": (data := os.urandom(4 << 20))}))
    request = model_pb2.ModelFilesRequest(model_name="org/model", revision="main", chunk_size=65536)
    # With a window that never grows, the server cannot run far ahead.
    with grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)]) as channel:
        chunks = stubs(channel, services.MODEL)["StreamModelFiles"](request, timeout=100)
        first = next(chunks)
        yield data, lambda: b"".join(chunk.data for chunk in (first, *chunks))


def test_a_coordinator_turns_unready_ends_waits_and_finishes_other_calls(hub, env, tmp_path):
    with started(*SERVE, "--origin", "*", **env) as serve, ExitStack() as stack:
        address, http = map(when_ready(serve).get, ("address", "http_address"))
        calls = stack.enter_context(Calls(address, [SERVICE]))
        request = pb.NextRequest(model="m", wait_seconds=MAX_WATCH_SECONDS)
        wait = stubs(calls.channel, SERVICE)["Next"].future(request)
        data, finish = stack.enter_context(in_mid_stream(address, hub, tmp_path / "repo"))
        assert (get(http, "/readyz").status, wait.done()) == (200, False)

        serve.terminate()
        while (ending := code_of(calls.List)) == "OK":
            pass
        assert ending in ("UNAVAILABLE", "CANCELLED")
        assert [get(http, path).status for path in ("/readyz", "/healthz")] == [503, 200]
        assert wait.code().name in ("UNAVAILABLE", "CANCELLED")
        assert serve.poll() is None
        assert finish() == data
        assert serve.wait(GRACE_SECONDS) == 0


def test_a_pull_that_waits_moves_to_the_other_coordinator(connect, tmp_path):
    store = f"sqlite://{tmp_path}/store"
    with started(*SERVE, "--store", store) as serve, ww.serve(store=store) as other:
        address, http = map(when_ready(serve).get, ("address", "http_address"))
        reader = connect([address, other.address], timeout=100)
        link = reader._node.directory
        link._in_use = link._servers.index(parse_address(address))
        with in_background(reader, reader.pull, "m", "1") as pull:
            eventually(lambda: b'pending_waits{method="Find"} 1' in get(http, "/metrics").body)
            serve.terminate()
            assert serve.wait(GRACE_SECONDS) == 0
            with connect(other.address).publish("m", "1", WEIGHTS), pull.result() as holding:
                assert_same_bytes(holding.tensors, WEIGHTS)


def test_a_call_that_never_ends_is_cut_off(hub, tmp_path, monkeypatch):
    use_in_this_process(hub, tmp_path / "hub", monkeypatch)
    monkeypatch.setattr("weightwire.coordinator.server.DRAIN_SECONDS", 0.01)
    monkeypatch.setattr("weightwire.coordinator.server._FLUSH_SECONDS", 0.01)
    with ExitStack() as stack:
        with embedded(cache_dir=tmp_path / "cache", timeout=FOREVER) as calls:
            _, finish = stack.enter_context(in_mid_stream(calls.address, hub, tmp_path / "repo"))
        with pytest.raises(grpc.RpcError):
            finish()


@contextmanager
def seed_in_mid_pull(connect, server, folder, *flags):
    """Yields once the seed has had its signal, and has left the directory."""
    write_checkpoint(folder, WEIGHTS)
    with started("seed", folder, "--server", server, *flags) as seed:
        model, version = map(when_ready(seed).get, ("model", "version"))
        with held_in_mid_pull(connect(**SMALL_PIECES), model, version, serve=False) as finish:
            observer = connect()
            seed.terminate()
            # Longer than a lease, as a busy machine can lose the seed's one brief farewell.
            eventually(lambda: not any(info.holders for info in observer.versions(model)), 60)
            yield seed, finish


def test_a_seed_takes_no_new_reader_and_finishes_those_that_it_has(connect, server, tmp_path):
    with seed_in_mid_pull(connect, server, tmp_path) as (seed, finish):
        assert seed.poll() is None
        holding = finish()
        assert_same_bytes(holding.tensors, WEIGHTS)
        assert [source.transport for source in holding.report.sources] == ["tcp"]
        assert seed.wait(GRACE_SECONDS) == 0


def test_a_stuck_reader_keeps_a_seed_only_until_its_drain_timeout(connect, server, tmp_path):
    with seed_in_mid_pull(connect, server, tmp_path, "--drain-timeout", 0.1) as (seed, _):
        assert seed.wait(10) == 0


def test_a_second_signal_cuts_the_drain_short(connect, server, tmp_path):
    with seed_in_mid_pull(connect, server, tmp_path, "--drain-timeout", FOREVER) as (seed, _):
        seed.terminate()
        assert seed.wait(GRACE_SECONDS) == 130


def test_a_seed_that_is_still_downloading_stops_cleanly(server, hub, env, tmp_path):
    uri, asked = hub.put(write_checkpoint(tmp_path / "repo", WEIGHTS)), threading.Event()
    hub.front.fault = lambda request: asked.set() or "stall"
    with started("seed", uri, "--server", server, **env) as seed:
        assert asked.wait(60)
        seed.terminate()
        assert seed.wait(GRACE_SECONDS) == 0
        assert not seed.stdout.read()


def test_an_invalid_drain_timeout_is_one_sentence(tmp_path):
    assert_one_sentence(run("seed", tmp_path, "--drain-timeout", "nan"), "--drain-timeout")
