"""`seed`, `pull` and `cache` as commands, with models on a Hub and in a bucket."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import weightwire as ww
from tests.support import layouts
from tests.support.commands import COMMAND, assert_one_sentence, run
from tests.support.files import read_files, some_bytes, write_checkpoint, write_files
from tests.support.hub import use_in_this_process
from tests.support.layouts import assert_same_bytes
from tests.support.waiting import eventually

TENSORS = layouts.plain(count=4)


@pytest.fixture
def hub(hub, tmp_path, monkeypatch, server):
    monkeypatch.setenv("WEIGHTWIRE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("WEIGHTWIRE_SERVER", server)
    use_in_this_process(hub, tmp_path / "hub-cache", monkeypatch)
    return hub


@pytest.fixture
def repo(tmp_path):
    return write_files(write_checkpoint(tmp_path / "repo", TENSORS, 2), {"config.json": b"{}"})


@contextmanager
def seeding(*uris, flags=()):
    with subprocess.Popen(
        [*COMMAND, "seed", *uris, *flags, "--json"], stdout=subprocess.PIPE
    ) as seed:
        try:
            yield seed, [json.loads(seed.stdout.readline()) for _ in uris]
        finally:
            seed.send_signal(signal.SIGTERM)
        assert seed.wait(20) == 0


def cached():
    return json.loads(run("cache", "list", "--json").stdout)["entries"]


def test_one_seed_serves_several_models_both_ways_from_one_mapping(
    connect, hub, minio, use, repo, tmp_path
):
    uris = [hub.put(repo), use(minio).put(repo), str(repo)]
    with seeding(*uris) as (seed, ready):
        hub.front.reset(), minio.front.reset()
        for number, uri in enumerate(uris):
            loaded = connect().load(uri, serve=False)
            fetched = connect().fetch(uri, tmp_path / f"to-{number}", serve=False)
            assert_same_bytes(loaded.tensors, TENSORS)
            assert read_files(fetched.path) == read_files(repo)
            assert (loaded.version, fetched.version) == (
                ready[number]["version"],
                ready[number]["files_version"],
            )
            assert {s.transport for h in (loaded, fetched) for s in h.report.sources} == {"local"}
        assert hub.front.bytes_served() == minio.front.bytes_served(".safetensors") == 0
        maps = Path(f"/proc/{seed.pid}/maps").read_text()
        assert maps.count("model-00001-of-00002.safetensors") == len(uris)
        assert "libtorch" not in maps
        assert [entry["in_use"] for entry in cached()] == [True, True]
    with seeding(*uris) as (_, ready):
        assert [each["report"]["wire_bytes"] for each in ready] == [0, 0, 0]
    assert not (tmp_path / "hub-cache").exists()


def test_an_offline_seed_serves_the_hubs_cache_where_it_lies(
    connect, hub, repo, tmp_path, monkeypatch
):
    uri = hub.put(repo)
    snapshot = run("pull", uri, WEIGHTWIRE_SERVER="127.0.0.1:1").stdout.strip()
    hub.stop()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with seeding(uri) as (_, [ready]):
        assert (ready["path"], cached()) == (snapshot, [])
        use_in_this_process(hub, tmp_path / "other-cache", monkeypatch)
        assert_same_bytes(connect().load(uri).tensors, TENSORS)
        assert read_files(connect().fetch(uri).path) == read_files(repo)


def test_a_seed_starts_again_from_its_own_cache_with_no_hub_and_no_fleet(hub, repo):
    uri = hub.put(repo)
    with seeding(uri) as (_, [before]):
        hub.stop()
    with ww.serve() as fresh, seeding(uri, flags=["--server", fresh.address]) as (_, [after]):
        assert (after["version"], after["tensors"]) == (before["version"], True)


def test_nothing_is_evicted_for_a_model_that_is_refused_or_wanted_next(hub, repo):
    a, b, c = (hub.put(repo) for _ in range(3))
    hub.push(repo, "org/gated")
    limit = ["--cache-bytes", "17MB"]
    with seeding(b, flags=limit), seeding(c, flags=limit):
        pass
    assert_one_sentence(run("seed", "org/gated", *limit), "is gated")
    assert len(cached()) == 2
    with seeding(a, c, flags=limit) as (_, ready):
        assert ready[1]["report"]["wire_bytes"] == 0


def test_a_seed_without_all_the_weights_serves_only_files(hub, repo):
    for pattern in ("*.safetensors", "*00001-*"):
        with seeding(hub.put(repo), flags=["--exclude", pattern]) as (_, [ready]):
            assert not ready["tensors"]


def test_the_least_lately_used_goes_first_and_never_one_in_use(connect, minio, use, hub, tmp_path):
    a, b, c, d = (use(minio).put_files({"file": some_bytes(1000, n)}) for n in range(4))
    client = connect(cache_bytes=2500)
    for uri in (a, b, a, c):
        client.fetch(uri).release()
    assert [entry["model"] for entry in cached()] == [a, c]
    held = [client.fetch(a), client.fetch(c, serve=False)]
    assert_one_sentence(run("seed", d, "--cache-bytes", 2500), "in use for .* raise `cache_bytes`")
    assert_one_sentence(run("cache", "remove", a), "is in use")
    held[1].release()
    client.fetch(d)
    assert [entry["model"] for entry in cached()] == [a, d]
    assert read_files(held[0].path) == {"file": some_bytes(1000, 0)}
    client.close()
    mine = write_files(tmp_path / "cache/not ours", {"file": b"kept"})
    assert run("cache", "remove", f"{a}/").returncode == 0
    assert [entry["model"] for entry in cached()] == [d]
    assert_one_sentence(run("cache", "remove", a), "has no .* see `weightwire cache list`")
    assert run("cache", "remove", "--all").returncode == 0
    assert (cached(), read_files(mine)) == ([], {"file": b"kept"})


def test_verify_finds_a_flipped_bit_and_the_next_fetch_mends_it(hub, minio, use, repo):
    uri = use(minio).put(repo)
    folder = Path(run("pull", uri).stdout.strip())
    assert run("cache", "verify").stdout.endswith(": intact\n")
    file = folder / "model-00002-of-00002.safetensors"
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    (folder / "config.json").unlink()
    result = run("cache", "verify", uri)
    assert result.returncode == 1
    assert f"'{file.name}' damaged; 'config.json' missing" in result.stdout
    assert "incomplete" in run("cache", "list").stdout
    assert json.loads(run("pull", uri, "--json").stdout)["report"]["wire_bytes"] == len(data) + 2
    assert run("cache", "verify").returncode == 0


def test_eight_pulls_into_one_folder_outlive_the_one_that_is_killed(hub, tmp_path):
    files = {f"part-{n}.bin": some_bytes(12_000_000, n) for n in range(3)}
    uri, to = hub.put(write_files(tmp_path / "repo", files)), tmp_path / "to"
    hub.front.rate = 10e6
    command = [*COMMAND, "pull", uri, "--to", to, "--json"]
    env = os.environ | {"WEIGHTWIRE_STORAGE_CONNECTIONS": "2", "WEIGHTWIRE_BUFFER_BYTES": "4MiB"}
    first = subprocess.Popen(command, env=env)
    eventually(lambda: hub.front.bytes_served() > 20e6)
    first.send_signal(signal.SIGSTOP)
    others = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(7)]
    first.kill(), first.wait()
    assert read_files(to) == {}
    while any(other.poll() is None for other in others):
        assert read_files(to).items() <= files.items()
        hub.front.rate = None
    moved = sorted(json.loads(other.communicate()[0])["report"]["wire_bytes"] for other in others)
    assert moved[:6] == [0] * 6
    assert 0 < moved[6] < 19e6
    assert read_files(to) == files
