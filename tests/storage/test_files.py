"""Folders as what is published and as destinations, and all that may go wrong in them."""

import os
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.files import read_files, some_bytes, write_checkpoint, write_files
from tests.support.waiting import after_first_piece, eventually
from weightwire.memory.mapped import MappedFile
from weightwire.settings import Settings
from weightwire.storage.fetching.cache import Cache

FILES = {
    "adapter.safetensors": some_bytes(6_000_000),
    "config.json": b"{}",
    "empty": b"",
    "nested/déjà vu/notes.txt": b"text",
}
NBYTES = sum(map(len, FILES.values()))


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "source", FILES)


@pytest.fixture
def to(tmp_path):
    return tmp_path / "to"


class Interrupted(Exception):
    pass


def interrupt():
    raise Interrupted


def test_a_published_folder_is_pulled_and_served_on(connect, model, source, to, transport):
    write_files(source, {".git/config": b"", ".cache/huggingface/x": b""})
    published = connect(transport=transport).publish(model, "1", source)
    first = connect(transport=transport).pull(model, "1", into=to)
    published.release()
    second = connect(transport=transport).pull(model, "1", into=to.with_name("second"))
    assert read_files(first.path) == read_files(second.path) == FILES
    assert [each.transport for each in second.report.sources] == [transport]
    assert connect().pull(model, "1", into=to).report.wire_bytes == 0
    assert bytes(connect().pull(model, "1").tensors["config.json"]) == b"{}"


def test_a_new_version_replaces_the_files_and_releases_their_holding(connect, model, source, to):
    publisher, reader = connect(), connect()
    with publisher.publish(model, "1", source):
        reader.pull(model, "1", into=to)
    before = (to / "config.json").open("rb")
    publisher.publish(model, "2", write_files(source, {"config.json": b"[]"}))
    reader.pull(model, reader.wait(model, after="1"), into=to)
    with before:
        assert (before.read(), (to / "config.json").read_bytes()) == (b"{}", b"[]")
    assert [version.holders for version in reader.versions(model)] == [0, 2]


@pytest.mark.parametrize("change", ["rewrite", "truncate"])
def test_a_published_file_that_changes_is_refused(connect, model, source, to, transport, change):
    connect(transport=transport).publish(model, "1", source)
    with (source / "adapter.safetensors").open("r+b") as file:
        file.write(b"new") if change == "rewrite" else file.truncate(100)
    with pytest.raises(ww.TransferFailed, match="while it was held") as caught:
        connect(transport=transport).pull(model, "1", into=to)
    assert (read_files(to), caught.value.dirty) == ({}, False)


def test_an_interrupted_fetch_resumes_and_trusts_only_what_it_can_check(connect, source, to):
    client = connect(buffer_bytes="1MiB")
    with pytest.raises(Interrupted), after_first_piece(interrupt):
        client.fetch(source, to)
    assert read_files(to) == {}
    journal = to / ".weightwire/journal"
    noted = (journal.stat().st_size - 8) // 32
    with max(to.glob(".weightwire/*.part"), key=os.path.getsize).open("r+b") as part:
        first_block = struct.unpack_from("<4Q", journal.read_bytes(), 8)[2]
        part.seek(first_block << 19)
        part.write(b"rot")
    with journal.open("ab") as file:
        file.write(b"half a record")
    client.fetch(source, to, include="config.json")
    assert client.fetch(source, to).report.wire_bytes == NBYTES - 2 - ((noted - 1) << 19)
    assert read_files(to) == FILES
    assert client.fetch(source, to).report.wire_bytes == 0
    assert not list(to.glob(".weightwire/*.part"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b"txet"),
        lambda file: file.write_bytes(b"longer"),
        Path.unlink,
        lambda file: (file.unlink(), os.mkfifo(file)),
    ],
)
def test_a_second_fetch_mends_only_what_has_changed_since(connect, source, to, damage):
    connect().fetch(source, to, serve=False)
    damage(to / "nested/déjà vu/notes.txt")
    assert connect().fetch(source, to).report.wire_bytes == 4
    assert read_files(to) == FILES


def test_a_folder_with_nowhere_to_go_is_served_where_it_lies(connect, source, to):
    for destination in (None, source):
        holding = connect().fetch(source, destination)
        assert (holding.path, holding.report.wire_bytes) == (source, 0)
    assert not (source / ".weightwire").exists()
    assert connect().fetch(source, to).report.sources[0].transport == "local"


def test_paths_as_people_write_them(connect, source, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    for uri, to, where in [
        ("~/source/", "~/my modèle/", "my modèle"),
        (source.as_uri(), (tmp_path / "a b").as_uri(), "a b"),
        ("./source", "new/and/deep", "new/and/deep"),
        ("source", "link", "real"),
    ]:
        connect().fetch(uri, to)
        assert read_files(tmp_path / where) == FILES


@pytest.mark.parametrize(
    "name",
    [
        "../out",
        "/out",
        "a/../../out",
        "a//b",
        "./a",
        "a/",
        "\0",
        "x" * 256,
        ".weightwire/journal",
        ".git/hooks/post-checkout",
    ],
)
def test_a_peers_name_that_leads_elsewhere_is_refused(connect, model, tmp_path, name):
    name = f"{tmp_path}{name}" if name.startswith("/") else name
    byte = torch.ones(1, dtype=torch.uint8)
    connect().publish(model, "1", {name: byte, "fine": byte.clone()})
    with pytest.raises(ww.InvalidInput, match="cannot lie inside a folder"):
        connect().pull(model, "1", into=tmp_path / "to")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["lock"]


def test_nothing_is_written_or_read_through_a_link_in_the_destination(connect, source, to):
    outside = write_files(to.with_name("outside"), {"config.json": b"{}"})
    to.mkdir()
    for name in (".weightwire", "nested"):
        (to / name).symlink_to(outside)
        with pytest.raises(ww.InvalidInput, match=f"{name}' is a link or a file"):
            connect().fetch(source, to)
        (to / name).unlink()
    connect().fetch(source, to, serve=False)
    (to / "config.json").unlink()
    (to / "config.json").symlink_to(outside / "config.json")
    assert connect().fetch(source, to).report.wire_bytes == 2
    assert not (to / "config.json").is_symlink()
    assert read_files(outside) == {"config.json": b"{}"}


@pytest.mark.parametrize("name", ["link/model.safetensors", "linked.safetensors"])
def test_no_link_leads_an_index_or_a_peer_out_of_the_source(connect, model, tmp_path, name):
    outside = write_checkpoint(tmp_path / "outside", layouts.plain(count=1, size=10))
    index = f'{{"weight_map": {{"w0": "{name}"}}}}'.encode()
    folder = write_files(tmp_path / "folder", {"model.safetensors.index.json": index})
    link = folder / name.partition("/")[0]
    link.symlink_to(outside if "/" in name else outside / "model.safetensors")
    client = connect()
    for verb in (client.load, client.fetch, lambda path: client.publish(model, "1", path)):
        with pytest.raises(ww.InvalidInput, match="leads out of that folder through a link"):
            verb(folder)


def test_links_that_stay_inside_or_lead_to_the_hubs_blobs_are_followed(connect, tmp_path, to):
    write_files(tmp_path, {f"blobs/{'a' * 64}": b"blob", "snapshots/1/sub/file": b"file"})
    links = {"blob": f"../../blobs/{'a' * 64}", "again": "sub", "sub/loop": ".."}
    for name, target in links.items():
        (tmp_path / "snapshots/1" / name).symlink_to(target)
    connect().fetch(tmp_path / "snapshots/1", to)
    assert read_files(to) == {"blob": b"blob", "again/file": b"file", "sub/file": b"file"}


def test_a_link_that_leads_out_matters_only_if_it_is_wanted(connect, source, to, tmp_path):
    write_files(tmp_path, {f"blobs/{'a' * 40}": b"another model's"})
    links = {"wandb": tmp_path / "blobs", "latest": "gone", "x": tmp_path / "blobs" / ("a" * 40)}
    for name, target in links.items():
        (source / name).symlink_to(target)
    for name in links:
        with pytest.raises(ww.WeightwireError, match=f"{name}'.* leave it out with `exclude`"):
            connect().fetch(source, to, exclude=list(links.keys() - {name}))
    connect().fetch(source, to, include="nested/")
    assert read_files(connect().fetch(source, to, exclude=["wandb/", "la*", "x"]).path) == FILES


def test_a_new_version_takes_away_only_what_the_old_one_brought(connect, source, to, caplog):
    client = connect()
    client.fetch(write_files(source, {"old.jinja": b"1", "edited.json": b"2", "both": b"3"}), to)
    client.fetch(write_files(source.with_name("other"), {"both": b"3", "theirs": b"4"}), to)
    write_files(to, {"edited.json": b"mine"})
    for name in ("old.jinja", "edited.json", "both"):
        (source / name).unlink()
    client.fetch(source, to, include="config.json")
    assert (to / "old.jinja").exists()
    client.fetch(source, to)
    assert read_files(to) == FILES | {"edited.json": b"mine", "both": b"3", "theirs": b"4"}
    assert "also has 'edited.json'" in caplog.text


def test_a_file_cut_short_just_as_it_is_sliced_does_not_kill_its_holder(
    connect, model, source, monkeypatch
):
    connect().publish(model, "1", source)

    def cut_just_too_late(self):
        os.truncate(self.path, 0)
        return True

    monkeypatch.setattr(MappedFile, "is_intact", cut_just_too_late)
    part = ww.Shard(torch.empty(100_000, dtype=torch.uint8), (7,), (6_000_000,))
    with pytest.raises(ww.TransferFailed, match="a file was cut short"):
        connect().pull(model, "1", {"adapter.safetensors": part})


def test_fetches_into_one_folder_take_turns_and_move_one_copy(connect, source, to):
    clients = [connect() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        holdings = list(pool.map(lambda client: client.fetch(source, to), clients))
    assert sorted(holding.report.wire_bytes for holding in holdings) == [0] * 7 + [NBYTES]
    assert read_files(to) == FILES


def test_a_fetch_that_stands_still_is_named_by_the_next(connect, source, to):
    def second_fetch():
        with pytest.raises(ww.Unavailable, match=r"fetch of 'slow' into .* no progress for 0.3"):
            connect().fetch(source, to, timeout=0.3)

    with after_first_piece(second_fetch):
        connect(name="slow", buffer_bytes="1MiB").fetch(source, to)


@pytest.mark.parametrize(
    ("options", "outcome"), [("size=4m", "do not fit in"), ("size=16m,ro", "cannot take the files")]
)
def test_a_full_or_read_only_disk_is_a_clear_error(server, source, to, options, outcome):
    to.mkdir()
    script = f'mount -t tmpfs -o {options} none "$0"; "$@"; find "$0" -type f -size +0'
    command = [sys.executable, "-m", "weightwire", "pull", source, "--to", to, "--server", server]
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, to, *command], capture_output=True, text=True
    )
    assert outcome in done.stderr
    assert set(done.stdout.split()) <= {str(to / ".weightwire/lock")}


def test_a_cache_that_is_deleted_under_a_fetch_is_a_clear_error(to):
    cache = Cache(Settings.gather({"cache_dir": str(to)}))
    lease = cache.enter("org/model", "1")
    shutil.rmtree(to)
    with pytest.raises(ww.Unavailable, match="removed while it was in use: fetch again"):
        cache.reserve(lease, {"config.json": 2}, lambda: None)


def test_stale_weights_in_the_destination_are_pointed_out(connect, source, to, caplog):
    connect().fetch(source, write_files(to, {"model.safetensors": b"old", "mine.txt": b"kept"}))
    assert "also has 'model.safetensors', which this version lacks" in caplog.text
    assert read_files(to) == FILES | {"model.safetensors": b"old", "mine.txt": b"kept"}


def test_a_released_folder_is_no_longer_mapped(connect, source, to):
    holding = connect().fetch(source, to)
    assert str(to) in Path("/proc/self/maps").read_text()
    holding.release()
    eventually(lambda: str(to) not in Path("/proc/self/maps").read_text())


def test_each_mistake_says_what_to_do(connect, model, source, to, tmp_path):
    client = connect()
    client.publish(model, "tensors", layouts.plain(count=1, size=10))
    write_files(tmp_path, {"file": b"", "taken/config.json/x": b""})
    (tmp_path / "bare").mkdir()
    for attempt, error, message in [
        (lambda: client.pull(model, "tensors", into=to), ww.LayoutMismatch, "made of tensors"),
        (lambda: client.pull(model, "1", into=to, staged=True), ww.InvalidInput, "`staged`"),
        (lambda: client.publish(model, "1", source, copy=True), ww.InvalidInput, "`copy`"),
        (lambda: client.publish(model, "1", tmp_path / "file"), ww.InvalidInput, "not a folder"),
        (lambda: client.publish(model, "1", tmp_path / "bare"), ww.NotFound, "has no files"),
        (lambda: client.fetch(source, tmp_path / "file"), ww.InvalidInput, "is a file"),
        (lambda: client.fetch(source, source / "in"), ww.InvalidInput, "is inside"),
        (lambda: client.publish(model, "1", str(source)), ww.InvalidInput, "for a folder Path"),
        (lambda: client.fetch(source, tmp_path / "taken"), ww.InvalidInput, "a file must go"),
        (lambda: client.fetch(source, "s3://bucket/x"), ww.InvalidInput, "a local folder"),
        (lambda: client.fetch(source, to, include=[]), ww.InvalidInput, "is empty"),
        (lambda: client.fetch(source, to, exclude=[1]), ww.InvalidInput, "takes a pattern"),
        (lambda: client.fetch(source, to, revision="main"), ww.NotFound, "no branches"),
    ]:
        with pytest.raises(error, match=message):
            attempt()
