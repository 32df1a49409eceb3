"""The real `huggingface_hub`, in processes with caches of their own, against a Hub on loopback."""

import itertools

import pytest

import weightwire as ww
from tests.support import layouts
from tests.support.files import sha256_of, write_checkpoint
from tests.support.hub import Hub


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.stop()


@pytest.fixture
def replica(spawn, hub, tmp_path):
    numbers = itertools.count()

    def start(cache=None, offline="0"):
        home = str(tmp_path / f"cache-{cache or next(numbers)}")
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": home,
            "HF_HUB_CACHE": home,
            "HF_HUB_OFFLINE": offline,
        }
        return spawn(coordinator.address, env=env | {"HF_HUB_DISABLE_XET": "1", "HF_TOKEN": ""})

    with ww.serve() as coordinator:
        yield start


def transports(loaded):
    return [source["transport"] for source in loaded["sources"]]


@pytest.mark.parametrize("files", [1, 3])
def test_the_second_replica_downloads_nothing(replica, hub, tmp_path, files):
    tensors = layouts.plain(count=4)
    commit = hub.push(write_checkpoint(tmp_path / "repo", tensors, files))
    first = replica().call("load", "org/model")
    downloaded = hub.tensor_bytes_served
    second = replica().call("load", "hf://org/model@main")
    assert (first["model"], first["version"]) == ("org/model", commit)
    assert (transports(first), transports(second)) == (["storage"], ["local"])
    assert first["sha256"] == second["sha256"] == sha256_of(tensors)
    assert hub.tensor_bytes_served == downloaded


def test_a_branch_that_moves_is_a_new_version_and_a_commit_stays(replica, hub, tmp_path):
    old, new = (layouts.plain(seed, count=1) for seed in (0, 1))
    commit = hub.push(write_checkpoint(tmp_path / "old", old))
    client = replica()
    client.call("load", "org/model")
    hub.push(write_checkpoint(tmp_path / "new", new))
    assert client.call("load", "org/model")["sha256"] == sha256_of(new)
    hub.stop()
    assert replica().call("load", "org/model", revision=commit)["sha256"] == sha256_of(old)


def test_resolving_reads_only_headers(replica, hub, tmp_path):
    commit = hub.push(write_checkpoint(tmp_path / "repo", layouts.plain(count=4), 2))
    info = replica().call("resolve", "org/model")
    assert (info["version"], info["nbytes"]) == (commit, 8_000_000)
    assert info["tensors"]["w3"] == [[500_000], "float32"]
    assert hub.tensor_bytes_served < 1_000_000
    assert transports(replica().call("pull", "org/model", commit)) == ["storage"]


@pytest.mark.parametrize("offline", ["0", "1"])
def test_the_cache_serves_when_the_hub_cannot(replica, hub, tmp_path, offline):
    tensors = layouts.plain(count=2)
    hub.push(write_checkpoint(tmp_path / "repo", tensors, 2))
    replica("shared").call("load", "org/model", serve=False)
    hub.stop()
    assert replica("shared", offline).call("load", "org/model")["sha256"] == sha256_of(tensors)
    with pytest.raises(ww.Unavailable, match="cannot be fetched from the Hub"):
        replica(offline=offline).call("load", "org/model")


def test_each_refusal_says_which_it_was(replica, hub, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/pytorch_model.bin").write_bytes(b"PK")
    hub.push(tmp_path / "repo")
    client = replica()
    for uri, error, message in [
        ("org/absent", ww.NotFound, "no folder 'org/absent', and no Hub model"),
        ("org/gated", ww.Unauthorized, "is gated"),
        ("hf://org/model@nope", ww.NotFound, "no revision 'nope'"),
        ("hf://a/b/c/d", ww.InvalidInput, "not the name of a Hub model"),
        ("org/model", ww.InvalidInput, r"only 'pytorch_model\.bin'"),
    ]:
        with pytest.raises(error, match=message):
            client.call("load", uri)
