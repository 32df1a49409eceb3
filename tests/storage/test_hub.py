"""Against a Hub on loopback. The cases that every kind of storage shares are in `services`."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants, scan_cache_dir, snapshot_download

import weightwire as ww
from tests.support import layouts
from tests.support.files import read_files, some_bytes, write_checkpoint, write_files
from tests.support.hub import TOKEN, use_in_this_process
from tests.support.layouts import assert_same_bytes
from tests.support.waiting import after_first_piece, eventually, free_port

TENSORS = layouts.plain(count=4)
OTHERS = {"config.json": b"{}", "sub/tokenizer.model": some_bytes(5000)}


@pytest.fixture
def replica(connect, hub, tmp_path, monkeypatch):
    """Each is a client with a cache of its own, until the next is made."""
    numbers = itertools.count()
    monkeypatch.setenv("WEIGHTWIRE_CACHE_DIR", str(tmp_path / "own-cache"))

    def start(cache=None, *, offline=False, **settings):
        use_in_this_process(hub, tmp_path / f"cache-{cache or next(numbers)}", monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        return connect(settings.pop("server", coordinator.address), **settings)

    with ww.serve() as coordinator:
        yield start


@pytest.fixture
def repo(tmp_path):
    return write_files(write_checkpoint(tmp_path / "repo", TENSORS, 2), OTHERS)


def transports(holding):
    return [source.transport for source in holding.report.sources]


def test_every_way_of_naming_a_model_means_one_version(replica, hub, repo):
    commit = hub.push(repo)
    replica().load("org/model")
    for uri in [
        "org/model/",
        " org/model\n",
        "org/model@main",
        "hf://org/model",
        f"hf://models/org/model@{commit}/",
        "https://huggingface.co/org/model",
        "huggingface.co/org/model/tree/main",
        "https://hf.co/org/model?library=vllm#usage",
        f"{hub.url}/org/model/tree/main/",
    ]:
        holding = replica().load(uri, serve=False)
        assert (holding.model, holding.version) == ("org/model", commit)
        assert transports(holding) == ["local"]


def test_revisions_subfolders_and_single_files(replica, hub, tmp_path):
    inner = layouts.plain(1, count=2, size=100)
    write_checkpoint(tmp_path / "repo/un net", inner)
    write_checkpoint(tmp_path / "repo", TENSORS)
    commit = hub.push(tmp_path / "repo", branch="refs/pr/7")
    for uri, revision in [
        ("hf://org/model@refs/pr/7/un net", None),
        ("hf://org/model/un net/", "refs/pr/7"),
        ("https://huggingface.co/org/model/tree/refs%2Fpr%2F7/un%20net", None),
        ("https://huggingface.co/org/model/blob/refs%2Fpr%2F7/un%20net/model.safetensors", None),
    ]:
        holding = replica().load(uri, revision=revision, serve=False)
        assert holding.version == commit
        assert_same_bytes(holding.tensors, inner)
    replica().resolve("hf://org/model/un net", revision=commit)
    assert_same_bytes(replica().pull("org/model/un net", commit).tensors, inner)
    holding = replica("sub").fetch("hf://org/model@refs/pr/7/un net")
    assert holding.path.parts[-3:] == ("snapshots", commit, "un net")
    assert read_files(holding.path) == read_files(tmp_path / "repo/un net")


def test_a_branch_that_moves_is_a_new_version_and_a_commit_stays(replica, hub, repo, tmp_path):
    commit, client = hub.push(repo), replica()
    client.load("org/model")
    client.fetch("org/model")
    newer = layouts.plain(1, count=4)
    hub.push(write_files(write_checkpoint(tmp_path / "new", newer, 2), OTHERS))
    assert_same_bytes(client.load("org/model").tensors, newer)
    assert read_files(client.fetch("org/model").path) == read_files(tmp_path / "new")
    hub.stop()
    assert_same_bytes(replica().load("org/model", revision=commit).tensors, TENSORS)


def test_a_fleet_asks_the_api_once_however_it_starts(replica, hub, repo):
    hub.push(repo)
    hub.fault = lambda request: time.sleep(0.3) if request.method == "HEAD" else None
    clients = [replica("none") for _ in range(12)]
    with ThreadPoolExecutor(12) as pool:
        holdings = list(pool.map(lambda client: client.load("org/model"), clients))
    assert sum(method == "HEAD" for method, _, _ in hub.requests) < 6
    hub.fault = None
    for holding in holdings:
        assert_same_bytes(holding.tensors, TENSORS)
        holding.release()
    for _ in range(3):
        replica().load("org/model", serve=False)
    assert len(hub.api_calls) == 1


def test_each_replica_asks_for_a_list_that_is_too_long_to_share(replica, hub, repo, monkeypatch):
    monkeypatch.setattr("weightwire.storage.hub.notes.MAX_NOTE_BYTES", 200)
    hub.push(repo)
    for _ in range(2):
        assert_same_bytes(replica().load("org/model", serve=False).tensors, TENSORS)
    assert len(hub.api_calls) == 2


@pytest.mark.parametrize("outage", ["stopped", "failing", "offline"])
def test_peers_serve_a_pinned_branch_while_the_hub_is_down(replica, hub, repo, outage):
    commit = hub.push(repo)
    replica().fetch("org/model"), replica().load("org/model")
    hub.stop() if outage == "stopped" else setattr(hub, "fault", lambda _: (503, {}))
    client = replica(offline=outage == "offline", stall_timeout=0.5)
    loaded, fetched = client.load("org/model"), client.fetch("org/model")
    assert_same_bytes(loaded.tensors, TENSORS)
    assert read_files(fetched.path) == read_files(repo)
    assert (fetched.version, transports(fetched)) == (commit, ["local"])
    assert "as the fleet last saw it" in loaded.report.fallbacks[0]
    assert (fetched.path / "config.json").is_symlink()


def test_peers_alone_supply_a_commit_that_nobody_can_list(replica, hub, repo):
    commit, port = hub.push(repo), free_port()
    replica(peers=f"127.0.0.1:{port}", port=port).fetch("org/model")
    client = replica(offline=True, peers=f"127.0.0.1:{port}")
    client.fetch("org/model", revision=commit, include="config.json")
    holding = client.fetch("org/model", revision=commit)
    assert (holding.version, read_files(holding.path)) == (commit, read_files(repo))
    with pytest.raises(ww.Unavailable, match="name a folder"):
        replica(offline=True, peers=f"127.0.0.1:{port}").fetch(f"hf://org/model@{commit}/sub")


@pytest.mark.parametrize("git_hash", ["sha1", "sha256"])
def test_what_is_fetched_is_a_cache_that_the_library_reads(replica, hub, repo, tmp_path, git_hash):
    hub.git_hash = git_hash
    commit = hub.push(repo)
    holding = replica("ours").fetch("org/model")
    cache = str(tmp_path / "cache-ours")
    assert snapshot_download("org/model", cache_dir=cache, local_files_only=True) == str(
        holding.path
    )
    assert read_files(holding.path) == read_files(repo)
    scanned = scan_cache_dir(cache)
    assert not scanned.warnings
    assert [list(each.refs) for each in scanned.repos] == [["main"]]

    assert hub.push(write_files(repo, {"README.md": b"new"})) != commit
    holding.release()
    assert replica("ours").fetch("org/model").report.wire_bytes == 3


@pytest.mark.parametrize("has_tree", [True, False])
def test_what_the_library_cached_is_not_downloaded_again(replica, hub, repo, tmp_path, has_tree):
    commit, cache = hub.push(repo), tmp_path / "cache-theirs"
    client = replica("theirs")
    snapshot_download("org/model", cache_dir=cache, endpoint=hub.url)
    for tree in [] if has_tree else cache.glob("*/trees/*"):  # Older versions write none.
        tree.unlink()
    hub.front.reset()
    for offline in (True, False):
        client = replica("theirs", offline=offline)
        assert_same_bytes(client.load("org/model", serve=False).tensors, TENSORS)
        holding = client.fetch("org/model", serve=False)
        assert (read_files(holding.path), holding.report.wire_bytes) == (read_files(repo), 0)
        assert (holding.version == commit) == (has_tree or not offline)
    assert hub.front.bytes_served() == 0


def test_part_of_a_cache_never_passes_for_the_whole(replica, hub, repo, tmp_path):
    hub.push(repo)
    replica("part").fetch("org/model", exclude="*00002.safetensors", serve=False)
    for verb in ("load", "fetch"):
        with pytest.raises((ww.Unavailable, ww.TransferFailed), match="HF_HUB_OFFLINE"):
            getattr(replica("part", offline=True), verb)("org/model")
    with pytest.raises(ww.Unavailable, match="give its commit as the revision"):
        replica(offline=True).load("org/other")


def test_a_cache_with_no_list_of_files_must_have_a_checkpoint(replica, hub, repo, tmp_path):
    hub.push(repo)
    client = replica("old", server=f"127.0.0.1:{free_port()}")

    def keep(pattern):
        replica("old").fetch("org/model", include=pattern, serve=False)
        next(tmp_path.glob("cache-old/*/trees/*")).unlink()
        replica("old", offline=True)

    keep("config.json")
    with pytest.raises(ww.Unavailable, match="only part of"):
        client.fetch("org/model")
    assert list(client.fetch("org/model", include="*.json").tensors) == ["config.json"]
    keep(["*.index.json", "*-00001-*"])
    with pytest.raises(ww.NotFound, match="lacks 'model-00002-of-00002"):
        client.fetch("org/model")


@pytest.mark.parametrize("edit", [b"[]", b'{"longer": 1}'])
def test_a_changed_copy_in_the_cache_is_kept_aside_and_never_served(replica, hub, repo, edit):
    hub.push(repo)
    with replica("edited").fetch("org/model") as holding:
        snapshot = holding.path
    (snapshot / "config.json").write_bytes(edit)
    assert replica("edited").fetch("org/model").report.wire_bytes == 2
    assert read_files(snapshot) == read_files(replica().fetch("org/model").path) == read_files(repo)
    assert (snapshot.parents[1] / ".weightwire/edited/config.json").read_bytes() == edit


def test_bytes_without_the_hubs_hash_are_not_installed(replica, hub, repo, tmp_path):
    hub.push(repo)
    right = dict(hub.front.blobs)
    hub.front.blobs = {name: data[:-1] + bytes([data[-1] ^ 1]) for name, data in right.items()}
    with pytest.raises(ww.TransferFailed, match="does not have the hash that the Hub lists"):
        replica().fetch("org/model", tmp_path / "to")
    assert read_files(tmp_path / "to") == {}
    hub.front.blobs = right
    assert read_files(replica().fetch("org/model", tmp_path / "to").path) == read_files(repo)


def test_an_outage_never_moves_the_caches_branch_back(replica, hub, repo, tmp_path):
    old = hub.push(repo)
    replica("ours").fetch("org/model")
    new = hub.push(repo)
    snapshot_download("org/model", cache_dir=tmp_path / "cache-ours", endpoint=hub.url)
    hub.stop()
    holding = replica("ours", stall_timeout=0.3).fetch("org/model")
    assert (holding.version, (holding.path.parents[1] / "refs/main").read_text()) == (old, new)


@pytest.mark.parametrize("model", ["org/gated", "org/private"])
def test_the_token_opens_a_model_and_goes_only_to_the_hub(replica, hub, repo, monkeypatch, model):
    hub.push(repo, model)
    refusal = ww.Unauthorized if "gated" in model else ww.NotFound
    for verb in ("load", "fetch"):
        with pytest.raises(refusal, match=r"(is gated|if it is private)") as caught:
            getattr(replica(), verb)(model)
        assert "HF_TOKEN" in str(caught.value)
    client = replica()
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(ww.Unauthorized, match="check that HF_TOKEN is valid"):
        client.load(model)
    monkeypatch.setenv("HF_TOKEN", TOKEN + "\n")
    assert_same_bytes(client.load(model).tensors, TENSORS)
    assert (client.fetch(model).path / "sub/tokenizer.model").is_symlink()
    assert not hub.front.saw_a_token


def test_a_head_leaves_a_slow_origin_for_a_peer_that_has_finished(replica, hub, tmp_path):
    tensors = layouts.plain(count=24)
    hub.push(write_checkpoint(tmp_path / "repo", tensors))
    replica("full").fetch("org/model", serve=False)
    hub.front.reset()
    hub.front.rate = 2e6
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(replica(storage_connections=2).load, "org/model")
        eventually(lambda: hub.front.bytes_served() > 100_000)
        replica("full", max_upload_rate="1GB").load("org/model", layouts.blank_like(tensors))
    assert_same_bytes(slow.result().tensors, tensors)
    assert "local" in transports(slow.result())
    assert hub.front.bytes_served() < 24e6


def test_a_files_address_is_asked_for_once_until_it_expires(replica, hub, tmp_path):
    tensors = layouts.plain(count=16)
    hub.push(write_checkpoint(tmp_path / "repo", tensors))
    with after_first_piece(lambda: setattr(hub.front, "signature", "second")):
        holding = replica(buffer_bytes="2MiB", storage_connections=2).load("org/model")
    assert_same_bytes(holding.tensors, tensors)
    asked = [path for _, path, _ in hub.requests if path.endswith(".safetensors")]
    assert 2 <= len(asked) <= 4 < len(hub.front.requests)


def test_the_hubs_own_rate_limit_is_waited_out(replica, hub, repo):
    hub.push(repo)
    limits = [(429, {"RateLimit": '"api";r=0;t=1'})]
    hub.fault = lambda request: limits.pop() if limits and request.lists else None
    replica().resolve("org/model")
    first, second = (at for _, path, at in hub.requests if path.startswith("/api/"))
    assert second - first >= 1


def test_each_refusal_says_which_it_was(replica, hub, tmp_path):
    hub.push(write_files(tmp_path / "repo", {"pytorch_model.bin": b"PK"}))
    client = replica()
    for uri, error, message in [
        ("org/absent", ww.NotFound, "no folder 'org/absent', and no Hub model"),
        ("hf://org/model@nope", ww.NotFound, "no revision 'nope'"),
        ("hf://org/model/nope", ww.NotFound, "no subfolder or file 'nope'"),
        ("hf://org/model/../other", ww.InvalidInput, "not a subfolder"),
        ("hf://org/model@..", ww.InvalidInput, "not a branch"),
        ("hf://a b/c", ww.InvalidInput, "not the name of a Hub model"),
        ("https://huggingface.co/datasets/org/model", ww.InvalidInput, "not the name of a Hub"),
        ("https://example.invalid/org/model?key=secret", ww.InvalidInput, "org/model'$"),
        ("org/model", ww.InvalidInput, r"only 'pytorch_model\.bin'"),
    ]:
        with pytest.raises(error, match=message):
            client.load(uri)
    hub.fault = lambda _: (200, {}, b"<html>Sign in to the network</html>")
    with pytest.raises(ww.Unavailable, match="is not the Hub"):
        client.load("org/model@other")
