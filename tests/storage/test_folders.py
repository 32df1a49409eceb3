import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightwire as ww
from tests.support import layouts
from tests.support.files import write_checkpoint, write_raw
from tests.support.layouts import assert_same_bytes, blank_like
from tests.support.waiting import after_first_piece, eventually, free_port

INDEX = "model.safetensors.index.json"
SMALL = layouts.plain(count=4, size=100)


def transports(holding):
    return [source.transport for source in holding.report.sources]


@pytest.mark.parametrize("files", [1, 3, 20])  # Twenty leaves some files with no tensors.
def test_a_checkpoint_equals_the_librarys_reading_of_it(connect, tmp_path, files):
    tensors = layouts.oddities() | {
        "scales": layouts.noise((4,), torch.float8_e8m0fnu),
        "packed": layouts.noise((3, 4), torch.float4_e2m1fn_x2),
    }
    del tensors["complex"]
    write_checkpoint(tmp_path, tensors, files)
    expected = {k: v for file in tmp_path.glob("*.safetensors") for k, v in load_file(file).items()}
    assert_same_bytes(connect().load(tmp_path).tensors, expected)


def test_a_file_with_no_tensors_loads(connect, tmp_path):
    save_file({}, tmp_path / "model.safetensors")
    assert [connect().load(tmp_path).tensors for _ in range(2)] == [{}, {}]


def test_shards_come_from_files_too(connect, tmp_path):
    whole = layouts.noise((3000, 1000))
    columns, rows = torch.empty(3000, 7), torch.empty(1000, 1000)
    shards = [ww.Shard(columns, (0, 500), whole.shape), ww.Shard(rows, (5, 0), whole.shape)]
    connect().load(write_checkpoint(tmp_path, {"w": whole}), {"w": shards})
    assert_same_bytes({"c": columns, "r": rows}, {"c": whole[:, 500:507], "r": whole[5:1005]})


@pytest.mark.parametrize("differ", [False, True])
def test_a_tied_destination_compares_the_files_two_copies(connect, tmp_path, differ):
    write_checkpoint(tmp_path, layouts.tied(untie=True, differ=differ))
    into = blank_like(layouts.tied())
    into["head"] = into["embed"]
    if differ:
        with pytest.raises(ww.LayoutMismatch, match="share memory"):
            connect().load(tmp_path, into)
        assert layouts.untouched(into)
    else:
        connect().load(tmp_path, into)
        assert_same_bytes(into, layouts.tied())


def test_every_way_of_writing_a_path_means_one_version(connect, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "my modèle", SMALL, 2)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    client = connect()
    first = client.load(folder)
    for uri in (f"{folder}/", "my modèle", "link", "~/link", folder.as_uri(), folder / INDEX):
        holding = client.load(uri, serve=False)
        assert (holding.model, holding.version) == (first.model, first.version)
        assert transports(holding) == ["local"]


def test_the_links_of_a_hub_cache_work_for_a_folder_and_for_a_file(connect, tmp_path):
    write_checkpoint(tmp_path / "blobs", SMALL)
    (tmp_path / "blobs/model.safetensors").rename(tmp_path / "blobs/0123abcd")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.safetensors").symlink_to("../blobs/0123abcd")
    for uri in ("snapshot", "snapshot/model.safetensors"):
        assert_same_bytes(connect().load(tmp_path / uri).tensors, SMALL)


def resave_index(folder, encode):
    (folder / INDEX).write_bytes(
        encode(json.dumps(json.loads((folder / INDEX).read_text()), indent=1))
    )


def save_one_file_over_several(folder):
    for file in folder.glob("*.safetensors"):
        file.unlink()
    write_checkpoint(folder, SMALL)


@pytest.mark.parametrize(
    "untidy",
    [
        lambda f: (f / INDEX).unlink(),
        lambda f: resave_index(f, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        lambda f: resave_index(f, lambda text: text.encode("utf-16")),
        lambda f: resave_index(f, lambda text: text.replace('"model-', '"./model-').encode()),
        lambda f: write_checkpoint(f, layouts.plain(1, count=4, size=100)),
        lambda f: ((f / INDEX).unlink(), (f / "._model.safetensors").write_bytes(b"\0\5\x16\7")),
        lambda f: (f / "pytorch_model.bin").write_bytes(b"PK"),
        save_one_file_over_several,
    ],
)
def test_folders_as_people_leave_them_load(connect, tmp_path, untidy):
    untidy(write_checkpoint(tmp_path, SMALL, 2))
    assert_same_bytes(connect().load(tmp_path).tensors, SMALL)


def entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ({"a": entry(0, 8)}, 7, "is truncated"),
        ({"a": entry(0, 8)}, 9, "longer than its tensors"),
        ({"a": entry(0, 8), "b": entry(4, 12)}, 12, "'b' does not start where"),
        ({"a": entry(4, 8)}, 8, "'a' does not start where"),
        ({"a": entry(0, 8, "F32")}, 8, "'a' has 8 bytes for F32"),
        ({"a": entry(0, 8, "Q4")}, 8, "dtype 'Q4'"),
        ({"a": entry(0, 8, shape=[-2, -4])}, 8, "'a' lacks a valid"),
        ({"a": entry(0, 8, shape=[8.0])}, 8, "'a' lacks a valid"),
        ({"a": entry(0, 8, ["U8"])}, 8, "'a' lacks a valid"),
        ({"a": 1}, 0, "'a' lacks a valid"),
        (b'{"a": 1, "a": 1}', 0, "appears twice"),
        (b'{"a": ', 0, "damaged header"),
        (b"[]", 0, "not a safetensors file"),
    ],
)
def test_an_inconsistent_file_is_refused(connect, tmp_path, header, size, message):
    with pytest.raises(ww.InvalidInput, match=message):
        connect().load(write_raw(tmp_path / "x.safetensors", header, bytes(size)))


FIRST = "model-00001-of-00002.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / FIRST).write_bytes(b""), "truncated"),
        (lambda f: os.truncate(f / FIRST, 40), "truncated inside its header"),
        (
            lambda f: (f / FIRST).write_text("<!DOCTYPE html><title>404</title>"),
            "not a safetensors",
        ),
        (lambda f: torch.save(SMALL, f / FIRST), "is a pickle"),
        (lambda f: (f / FIRST).unlink(), f"lacks '{FIRST}'"),
        (lambda f: ((f / FIRST).unlink(), (f / INDEX).unlink()), f"lacks '{FIRST}'"),
        (lambda f: ((f / FIRST).unlink(), (f / FIRST).symlink_to("gone")), "links to none"),
        (lambda f: save_file({}, f / FIRST), "lists 'w0', 'w2', which its files lack"),
        (
            lambda f: ((f / INDEX).unlink(), shutil.copy(f / FIRST, f / "old.safetensors")),
            "Several files",
        ),
        (lambda f: (f / INDEX).write_text('{"weight_map": {}}'), "lists no tensor"),
        (lambda f: (f / INDEX).write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (lambda f: (f / INDEX).write_text("{"), "not JSON with a weight_map"),
        (lambda f: (f / INDEX).write_text('{"weight_map": {"a": "../x"}}'), "points outside"),
        (lambda f: [file.unlink() for file in f.iterdir()], "no safetensors file"),
        (shutil.rmtree, "no file or folder"),
    ],
)
def test_a_damaged_folder_is_refused(connect, tmp_path, damage, message):
    damage(write_checkpoint(tmp_path / "model", SMALL, 2))
    with pytest.raises((ww.InvalidInput, ww.NotFound), match=message):
        connect().load(tmp_path / "model")


def test_a_file_replaced_at_the_same_size_and_time_is_a_new_version(connect, tmp_path):
    file = write_checkpoint(tmp_path, SMALL) / "model.safetensors"
    old, status = connect().load(tmp_path), file.stat()
    newer = layouts.plain(1, count=4, size=100)
    write_checkpoint(tmp_path, newer)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    new = connect().load(tmp_path)
    assert new.version != old.version
    assert_same_bytes(new.tensors, newer)
    with pytest.raises(ww.NotFound, match="have changed"):
        connect().load(tmp_path, revision=old.version)


@pytest.mark.parametrize("change", ["rewrite", "truncate"])
def test_a_file_that_changes_in_mid_read_is_an_error(connect, tmp_path, change):
    file = write_checkpoint(tmp_path, layouts.plain()) / "model.safetensors"

    def act():
        with file.open("r+b") as opened:
            opened.seek(10_000)
            opened.write(b"new") if change == "rewrite" else opened.truncate()

    with (
        after_first_piece(act),
        pytest.raises(ww.TransferFailed, match="changed while it was read"),
    ):
        connect(buffer_bytes="2MiB").load(tmp_path)


def test_resolving_makes_storage_a_source_for_every_client(connect, tmp_path):
    info = connect().resolve(write_checkpoint(tmp_path, SMALL))
    assert (info.holders, info.nbytes, info.tensors["w0"]) == (0, 1600, ((100,), "float32"))
    assert connect().describe(info.model, info.version) == info
    pulls = [connect().pull(info.model, info.version) for _ in range(2)]
    assert list(map(transports, pulls)) == [["storage"], ["local"]]
    assert_same_bytes(pulls[1].tensors, SMALL)


def test_storage_takes_over_from_a_peer_that_dies(spawn, server, connect, tmp_path):
    peer = spawn(server)
    peer.call("load", str(write_checkpoint(tmp_path, layouts.plain())))
    with after_first_piece(lambda: (peer.process.kill(), peer.process.wait())):
        holding = connect(buffer_bytes="2MiB").load(tmp_path)
    assert transports(holding) == ["local", "storage"]
    assert holding.report.wire_bytes == holding.report.nbytes
    assert_same_bytes(holding.tensors, layouts.plain())


def test_with_no_coordinator_load_warns_and_is_listed_once_there_is_one(connect, tmp_path, caplog):
    address = f"127.0.0.1:{free_port()}"
    client = connect(address, timeout=300)
    holding = client.load(write_checkpoint(tmp_path, SMALL))
    assert_same_bytes(holding.tensors, SMALL)
    assert "cannot be reached" in caplog.text
    assert "no peer was asked" in holding.report.fallbacks[0]
    with ww.serve(address):
        eventually(lambda: [info.holders for info in client.versions(holding.model)] == [1])
        client.close()


def test_a_file_uri_never_falls_back_to_the_working_directory(connect, tmp_path, monkeypatch):
    monkeypatch.chdir(write_checkpoint(tmp_path, SMALL))
    other = write_checkpoint(tmp_path / "a#b?c", {"other": torch.ones(1)})
    for uri in ("file://a#b?c", f"file://localhost{other}"):
        assert list(connect().load(uri).tensors) == ["other"]
    with pytest.raises(ww.NotFound):
        connect().load("file://absent")


def test_the_index_that_is_named_is_the_one_that_counts(connect, tmp_path):
    write_checkpoint(tmp_path, SMALL, 2)
    save_file({"half": torch.ones(1)}, tmp_path / "model.fp16.safetensors")
    index = tmp_path / "model.safetensors.index.fp16.json"
    index.write_text('{"weight_map": {"half": "model.fp16.safetensors"}}')
    assert list(connect().load(index).tensors) == ["half"]
    assert_same_bytes(connect().load(tmp_path).tensors, SMALL)


def test_files_that_another_loader_might_read_are_not_ignored_silently(connect, tmp_path, caplog):
    write_checkpoint(write_checkpoint(tmp_path, SMALL, 2), SMALL)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"w0": FIRST}}))
    connect().load(tmp_path)
    assert "Ignoring 'model.safetensors', 'model-00002-of-00002.safetensors'" in caplog.text
