import errno
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightwire as ww
from weightwire.layout.columns import ints
from weightwire.storage.retrier import Retrier
from weightwire.storage.vaults import open_vault
from weightwire.storage.vaults.uploads import part_bytes

LARGE = random.Random(0).randbytes(part_bytes(0) + 100_001)  # Two parts.


def patient():
    return Retrier(20, 10)


def put(vault, name, data):
    vault.put(name, [data], len(data), patient())


def names(vault, folder=""):
    return [entry.file.name for entry in vault.list(folder, patient())]


def read(vault, file, start, end):
    data = np.empty(end - start, dtype=np.uint8)
    with vault.reading(file, start, end, patient()) as stream:
        stream(ints([(data.ctypes.data, len(data))]))
    return data.tobytes()


class Contract:
    """What holds for every kind. The object stores run it in tests/storage/services."""

    def test_it_starts_empty(self, vault):
        assert (names(vault), names(vault, "a"), vault.folders(patient())) == ([], [], ())
        assert vault.get("a/b", 10, patient()) is vault.find("a/b", patient()) is None
        vault.delete(["a/b"], patient())

    def test_files_are_listed_read_and_deleted(self, vault):
        files = {"a/b/c": b"123", "a/empty": b"", "a-2/d": b"4", "top": b"56"}
        for name, data in files.items():
            put(vault, name, data)
        vault.close()
        entries = vault.list("", patient())
        assert {e.file.name: vault.get(e.file.name, 3, patient()) for e in entries} == files
        assert all(entry.file == vault.find(entry.file.name, patient()) for entry in entries)
        assert all(abs(entry.modified - time.time()) < 600 for entry in entries)
        assert (names(vault, "a"), names(vault, "top")) == (["a/b/c", "a/empty"], [])
        assert vault.folders(patient()) == ("a", "a-2")
        for name in "a", "top/below":
            assert vault.get(name, 3, patient()) is vault.find(name, patient()) is None
        with pytest.raises(ww.InvalidInput, match="larger than the 2 bytes"):
            vault.get("a/b/c", 2, patient())
        vault.delete(iter(["absent", "a/b/c", "a/empty", "top"]), patient())
        assert (names(vault), vault.folders(patient())) == (["a-2/d"], ("a-2",))

    def test_a_replaced_or_deleted_file_is_not_read(self, vault):
        put(vault, "a", b"123")
        old = vault.find("a", patient())
        assert read(vault, old, 1, 3) == b"23"
        put(vault, "a", b"4567")
        new = vault.find("a", patient())
        with pytest.raises(ww.Unavailable, match="changed"):
            read(vault, old, 1, 3)
        vault.delete(["a"], patient())
        with pytest.raises(ww.Unavailable):
            read(vault, new, 1, 3)

    def test_racing_creates_have_one_winner(self, vault):
        line = threading.Barrier(4)

        def race(number):
            own = open_vault(vault.uri)
            own.create(f"warm/{number}", b"", patient())
            line.wait()
            return own.create("a/b", b"%d" % number, patient())

        with ThreadPoolExecutor(4) as pool:
            (winner,) = (b"%d" % n for n, won in enumerate(pool.map(race, range(4))) if won)
        assert (vault.get("a/b", 1, patient()), names(vault, "a")) == (winner, ["a/b"])
        assert vault.create("a/b", winner, patient())
        assert not vault.create("a/b", b"", patient())

    def test_a_large_file_from_a_buffer_that_is_reused(self, vault):
        def chunks():
            buffer = memoryview(bytearray(3_000_000))
            for start in range(0, len(LARGE), len(buffer)):
                assert threading.current_thread() is caller
                piece = LARGE[start : start + len(buffer)]
                buffer[: len(piece)] = piece
                yield buffer[: len(piece)]

        caller = threading.current_thread()
        vault.put("a", chunks(), 2 * len(LARGE), patient())
        assert read(vault, vault.find("a", patient()), 0, len(LARGE)) == LARGE

    def test_failing_chunks_leave_what_was_there(self, vault):
        def chunks(count):
            yield from [LARGE] * count
            raise error

        error = OSError(errno.ENOSPC, "Not the vault's")
        put(vault, "a", b"old")
        for name, count in ("a", 2), ("b/c", 0):
            with pytest.raises(OSError) as caught:
                vault.put(name, chunks(count), 1 << 30, patient())
            assert caught.value is error
        with pytest.raises(ww.InvalidInput, match="larger than the 1 bytes"):
            vault.put("a", [b"1", b"2"], 1, patient())
        (cancelled := patient()).cancel()
        with pytest.raises(ww.Unavailable, match="given up"):
            vault.put("a", [b"1"], 1, cancelled)
        assert (names(vault), vault.folders(patient())) == (["a"], ())
        assert vault.get("a", 3, patient()) == b"old"

    def test_no_name_leads_out(self, vault):
        for name in "", "../a", "/a", "a//b", "a/./b", "a\0":
            with pytest.raises(ww.InvalidInput, match="not the name of a file"):
                vault.create(name, b"1", patient())
            with pytest.raises(ww.InvalidInput, match="not the name of a file"):
                vault.delete([name], patient())
        with pytest.raises(ww.InvalidInput, match="not the name of a file"):
            names(vault, "..")


@pytest.fixture
def vault(tmp_path):
    return open_vault(str(tmp_path / "new" / "vault"))


class TestFolder(Contract):
    pass


def test_addresses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for uri in "a b/", f"file://{tmp_path}/a%20b", tmp_path / "x" / ".." / "a b":
        assert (vault := open_vault(uri)).uri == str(tmp_path.resolve() / "a b")
    assert (names(vault), os.listdir(tmp_path), vault.remote) == ([], [], False)
    for uri in "hf://org/model", "http://me:secret@host/a?secret", "", None:
        with pytest.raises(ww.InvalidInput, match="a folder, or an s3://") as caught:
            open_vault(uri)
        assert "secret" not in str(caught.value)
    for uri in "s3://me:secret/x@b/a", "s3://secret@b/a", "az://b/a?sig=secret":
        with pytest.raises(ww.InvalidInput, match="in the cloud's variables") as caught:
            open_vault(uri)
        assert "secret" not in str(caught.value)


def test_ten_thousand_parts_suffice():
    for most in 0, 10_000 * part_bytes(0) + 1, 5 << 40:
        assert most <= 10_000 * part_bytes(most) <= max(2 * most, 10_000 * part_bytes(0))


def test_a_killed_writer_leaves_only_a_draft(vault):
    code = f"""
import os
from weightwire.storage.retrier import Retrier
from weightwire.storage.vaults import open_vault
chunks = (chunk or os._exit(7) for chunk in (b"half", None))
open_vault({vault.uri!r}).put("a/b", chunks, 8, Retrier(1, 1))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 7
    (draft,) = names(vault)
    assert draft.startswith("a/.") and vault.find("a/b", patient()) is None
    vault.delete([draft], patient())
    assert os.listdir(vault.uri) == []


def test_writers_survive_the_removal_of_their_folders(vault):
    def churn(number):
        name = f"a/b/c/{number}"
        for _ in range(20):
            assert vault.create(name, b"1", patient())
            assert name in names(vault)
            vault.delete([name], patient())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    assert os.listdir(vault.uri) == []


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ("write", errno.ENOSPC, "free some space"),
        ("fsync", errno.EDQUOT, "free some space"),
        ("mkdir", errno.EROFS, "mount it for writing"),
        ("mkdir", errno.EACCES, "permission"),
        ("link", errno.EPERM, "no hard links"),
    ],
)
def test_what_a_disk_refuses(vault, monkeypatch, call, code, words):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with (
        monkeypatch.context() as patch,
        pytest.raises(ww.InvalidInput, match=f"Cannot write.*{words}"),
    ):
        patch.setattr(os, call, refuse)
        vault.create("a/b", b"1", patient())
    assert names(vault) == []


def test_a_link_whose_reply_is_lost(vault, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: link(*paths) or link(*paths))
    assert vault.create("a", b"1", patient())


def test_what_is_in_the_way(vault, tmp_path):
    put(vault, "a/b", b"1")
    for write in put, lambda vault, *file: vault.create(*file, patient()):
        with pytest.raises(ww.InvalidInput, match="a file is in the way"):
            write(vault, "a/b/c/d", b"1")
        with pytest.raises(ww.InvalidInput, match="a folder is in the way"):
            write(vault, "a", b"1")
    on_a_file = open_vault(f"{vault.uri}/a/b")
    for use in names, lambda vault: vault.get("c", 1, patient()):
        with pytest.raises(ww.InvalidInput, match="a file is in the way"):
            use(on_a_file)
    os.symlink(tmp_path, f"{vault.uri}/out")
    for use in names, lambda vault: put(vault, "out/c", b"1"):
        with pytest.raises(ww.InvalidInput, match="symbolic link"):
            use(vault)
    assert os.listdir(tmp_path) == ["new"]
