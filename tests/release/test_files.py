"""The files that 0.1.0 leaves on a disk are used as they are, and a later release's are spared."""

import json
import struct

import pytest
import zstandard

import weightwire as ww
from tests.release.pins.outputs import ARCHIVE, printed
from tests.release.recorded.common import FOLDER, MODEL, step
from tests.release.recorded.files import COMMIT, FILES, KERNELS, copy_of, hub_with
from tests.support.files import read_files
from tests.support.layouts import assert_same_bytes
from weightwire.coordinator.access import rules
from weightwire.integrations.compile_caches import CompileCaches
from weightwire.modelexpress.server.models import snapshots
from weightwire.settings import Settings
from weightwire.storage.archive.index import Index
from weightwire.storage.fetching.cache import Cache
from weightwire.storage.hub import cache as hub_cache
from weightwire.storage.names import Choice
from weightwire.transfer.verbs.fetch import pin_files
from weightwire.transfer.verbs.seed import seed

NEXT_COMMIT = "c1" * 20


def everything_in(folder):
    """A lock's file names whoever took it last."""
    paths = (path for path in folder.rglob("*") if path.is_file() and "lock" not in path.name)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def make_later(path):
    data = path.read_bytes()
    later = data[:4] + struct.pack("<I", 2) if data.startswith(b"WWJL") else b'{"format": 2}'
    path.write_bytes(later)


@pytest.fixture
def hub(tmp_path):
    with hub_with(FILES, tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def client(tmp_path):
    with ww.serve() as server, ww.connect(server.address, cache_dir=tmp_path / "cache") as client:
        yield client


def seeded(client):
    return seed(client._node, pin_files(client._node, MODEL, None, 20), Choice())[0]


def test_a_folder_needs_no_download_and_loses_only_what_its_next_version_lacks(client, tmp_path):
    folder = copy_of("folder", tmp_path)
    (folder / "mine").write_bytes(b"mine")
    with hub_with(FILES, tmp_path / "hub"):
        assert client.fetch(MODEL, folder, serve=False).report.wire_bytes == 0
    fewer = {name: data for name, data in FILES.items() if name != "weights.bin"}
    with hub_with(fewer, tmp_path / "hub", NEXT_COMMIT):
        assert client.fetch(MODEL, folder, serve=False).report.wire_bytes == 0
    assert read_files(folder) == fewer | {"mine": b"mine"}


def test_a_folder_is_written_as_it_was(hub, client, tmp_path):
    client.fetch(MODEL, tmp_path / "folder", serve=False)
    assert everything_in(tmp_path / "folder") == everything_in(FOLDER / "files/folder")


def test_the_cache_is_listed_checked_and_seeded_from_with_no_download(hub, client, tmp_path):
    cache = copy_of("cache", tmp_path)
    (entry,) = printed("cache", "verify", "--cache-dir", cache)["entries"]
    assert (entry["version"], entry["damaged"], entry["missing"]) == (COMMIT, [], [])
    holding = seeded(client)
    assert (str(holding.path), holding.report.wire_bytes) == (entry["path"], 0)
    assert read_files(holding.path) == FILES
    ((snapshot, _),) = snapshots.recorded(Cache(client._settings), entry["model"])
    assert (snapshot.revision, snapshot.names(ignore_weights=False)) == (COMMIT, sorted(FILES))


def test_the_hubs_cache_needs_no_hub(client, tmp_path):
    with hub_with(FILES, copy_of("hub", tmp_path)) as hub:
        holding = client.fetch(MODEL, revision=COMMIT, serve=False)
    assert (read_files(holding.path), holding.report.wire_bytes, hub.requests) == (FILES, 0, [])


@pytest.mark.parametrize("name", ["journal", "fetched.json"])
def test_a_later_folder_is_refused_and_left_alone(client, tmp_path, name):
    make_later((folder := copy_of("folder", tmp_path)) / ".weightwire" / name)
    before = everything_in(folder)
    with (
        hub_with({"config.json": b"{}"}, tmp_path / "hub", NEXT_COMMIT),
        pytest.raises(ww.InvalidInput, match="format 2: upgrade weightwire"),
    ):
        client.fetch(MODEL, folder)
    assert everything_in(folder) == before


@pytest.mark.parametrize("name", ["journal", "entry.json"])
def test_a_later_cache_is_refused_and_left_alone(hub, client, tmp_path, name):
    (entry,) = (cache := copy_of("cache", tmp_path)).glob("*/.weightwire")
    make_later(entry / name)
    before = everything_in(entry.parent)
    for use in (lambda: seeded(client), lambda: printed("cache", "verify", "--cache-dir", cache)):
        with pytest.raises(ww.InvalidInput, match="format 2: upgrade weightwire"):
            use()
    assert everything_in(entry.parent) == before


def test_a_later_snapshot_for_stock_clients_is_passed_over_and_left_alone(tmp_path):
    cache = Cache(Settings.gather({"cache_dir": copy_of("cache", tmp_path)}))
    ((snapshot, folder),) = snapshots.recorded(cache, model := cache.survey()[0][0].model)
    make_later(folder / ".weightwire/modelexpress.json")
    before = everything_in(folder)
    assert snapshots.recorded(cache, model) == []
    with pytest.raises(ww.InvalidInput, match="format 2: upgrade weightwire"):
        snapshots.record(snapshot, folder, as_newest=True)
    assert everything_in(folder) == before


def test_a_later_listing_of_the_hubs_own_library_is_left_alone(tmp_path):
    cache = hub_cache.HubCache(copy_of("hub", tmp_path), MODEL)
    tree, path = cache.tree(COMMIT), cache.root / f"trees/{COMMIT}.json"
    path.write_text(later := '{"format_version": 2}')
    cache.remember("main", COMMIT, tree, is_sure=True)
    assert (tree.keys(), cache.tree(COMMIT), path.read_text()) == (FILES.keys(), None, later)


@pytest.mark.parametrize(("version", "expected"), [("1", KERNELS), ("2", {})])
def test_a_compile_cache_is_installed_unless_it_is_later(
    connect, model, tmp_path, monkeypatch, version, expected
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    client = connect(cache_dir=tmp_path / "own", compile_caches="triton")
    with CompileCaches(client, model) as caches:
        caches.install()
        variant = caches.report()["caches"]["triton"]["variant"]  # It has this host's versions.
    packed = copy_of("compile-cache", tmp_path)
    connect().publish(f"compile-caches/{model}", version, packed, variant=f"{variant}.0")
    shelved = copy_of("compile-cache", tmp_path / "own/.compile-caches-2/unused")
    with CompileCaches(client, model) as caches:
        caches.install()
        assert (read_files(tmp_path / "triton"), caches.report()["notes"]) == (expected, [])
    assert read_files(shelved) == read_files(packed)


@pytest.fixture
def archived(tmp_path):
    """The archive, and a client of it. tests/storage/archive has another, with more cases."""
    archive = copy_of("archive", tmp_path)
    with ww.serve() as server, ww.connect(server.address, archive=archive) as client:
        yield archive, client


def test_the_archive_is_read_added_to_and_pruned(archived):
    archive, client = archived
    assert client.wait(MODEL, after="step 0") == "step 2"
    assert_same_bytes(client.pull(MODEL, "step 2").tensors, step(2))
    client.publish(MODEL, "step 3", step(3)).save()
    pruned = printed("archive", "prune", "--keep", 2, "--archive", archive)
    assert [each["version"] for each in pruned["bases"]] == ["step 0", "step 1"]
    assert printed("archive", "verify", "--archive", archive)["faults"] == []


def test_a_later_archive_is_refused_by_all_that_reads_or_writes_it(archived):
    archive, client = archived
    (commit,) = archive.glob("*/versions/step-2-*/*.json")
    make_later(commit)
    before, flags = everything_in(archive), ["--archive", archive]
    for use in (
        lambda: client.pull(MODEL, "step 2"),
        lambda: client.wait(MODEL),
        lambda: client.publish(MODEL, "step 2", step(2)).save(),
        lambda: printed("archive", "prune", MODEL, "--keep", 0, "--grace", 0, *flags),
        lambda: printed("archive", "verify", *flags),
    ):
        with pytest.raises(ww.InvalidInput, match=r"format 2.*upgrade"):
            use()
    assert everything_in(archive) == before


@pytest.mark.parametrize("later", [{"format": 2}, {"digests": "blake3"}], ids=str)
def test_a_later_index_is_not_called_damaged(later):
    data = zstandard.decompress(min(ARCHIVE.glob("*/data/*/*.index")).read_bytes())
    length, rest = struct.unpack_from("<II", data)
    header = json.dumps(json.loads(data[8 : 8 + length]) | later).encode()
    data = struct.pack("<II", len(header), rest) + header + data[8 + length :]
    with pytest.raises(ww.InvalidInput, match="upgrade"):
        Index.decode(zstandard.compress(data), "there")


def test_a_file_of_rules_with_every_key_means_what_it_did(tmp_path):
    text = b"""
        audiences = ["weightwire"]
        grant_seconds = 100
        review_seconds = 10
        [[rules]]
        token_file = "token"
        service_accounts = ["training:*"]
        read = ["*"]
        publish = ["policy*"]
    """
    (tmp_path / "token").write_text("secret\n")
    (rule,), *rest = rules.parse(str(tmp_path), text)
    assert rest == [("weightwire",), 10, 100]
    assert (rule.tokens.value, rule.accounts) == (("secret",), ("training:*",))
    assert [rule.rights.may_publish(name) for name in ("policy-2", "other")] == [True, False]
