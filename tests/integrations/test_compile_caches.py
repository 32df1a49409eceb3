"""Sharing, with files of the tests' own in the tools' folders. `engines` has the compilers."""

import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import weightwire as ww
from tests.support.waiting import free_port, kill
from weightwire.cli.worker import Worker, call_all, results_of
from weightwire.integrations.compile_caches import CompileCaches, cache, parts
from weightwire.integrations.compile_caches.table import TOOLS
from weightwire.settings import COMPILE_CACHES, Settings

# Eight imports of torch would take longer than all else here, and it is no dependency.
CHILD = """
import sys
sys.modules["torch"] = None
import weightwire as ww
from weightwire.integrations.compile_caches import CompileCaches

class Rank:
    def connect(self, server, model):
        self.caches = CompileCaches(ww.connect(server, compile_caches="triton"), model)

    def do(self, verb):
        getattr(self.caches, verb)()
        return self.caches.report()
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read(folder):
    paths = (path for path in folder.rglob("*") if ".weightwire" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def snapshots(home):
    return list(home.glob(".cache/weightwire/.compile-caches-1/*/files"))


def triton(home):
    return home / ".triton/cache"


def counts(caches, *names, of="triton"):
    return tuple(caches.report()["caches"][of][name] for name in names)


@pytest.fixture(autouse=True)
def _default_folders(monkeypatch, tmp_path):
    for name in [name for name in os.environ if "CACHE" in name or name == "TRITON_HOME"]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("FLASHINFER_WORKSPACE_BASE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


@pytest.fixture
def start(connect, model, monkeypatch, tmp_path):
    """A replica that has installed, on the host whose home is the folder of that name."""
    with ExitStack() as stack:

        def start(host, key=None, **settings):
            monkeypatch.setenv("HOME", str(tmp_path / host))
            client = connect(**{"compile_caches": "triton", "name": host, **settings})
            caches = stack.enter_context(CompileCaches(client, model, key))
            caches.install()
            return caches

        yield start


@pytest.fixture
def ranks(server, model, tmp_path):
    """Processes, each on the host that is named."""
    (tmp_path / "child.py").write_text(CHILD)
    path, workers = f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}", []

    def ranks(*hosts):
        envs = [{"HOME": str(tmp_path / host), "PYTHONPATH": path} for host in hosts]
        workers.extend(started := [Worker("child:Rank", env=env) for env in envs])
        call_all(started, "connect", server, model)
        return started

    yield ranks
    for worker in workers:
        kill(worker)
        worker.close()


def test_the_setting_is_off_or_all_or_some():
    assert tuple(TOOLS) == COMPILE_CACHES
    for given, names in [
        (None, ()),
        ("0", ()),
        ([], ()),
        (True, COMPILE_CACHES),
        ("Triton, torch", ("torch", "triton")),
        (["cute"], ("cute",)),
    ]:
        assert Settings.gather({"compile_caches": given}).compile_caches == names
    with pytest.raises(ww.InvalidInput, match="expected true, false, or some of torch,triton"):
        ww.connect(compile_caches="inductor")


def test_nothing_is_taken_or_given_without_the_setting(start, tmp_path):
    write(triton(tmp_path / "a"), {"k/a": b"a"})
    start("a", compile_caches=False).publish()
    assert counts(start("b"), "received") == (0,)
    start("a").publish()
    off = start("c", compile_caches=False)
    assert not (tmp_path / "c").exists()
    assert (off.report()["enabled"], off.report()["caches"]) == (False, {})


def test_nothing_heavy_is_imported_without_the_setting():
    code = """if True:
        import sys, weightwire
        from weightwire.integrations.compile_caches import CompileCaches, keys
        with CompileCaches(weightwire.connect("127.0.0.1:9"), "model") as caches:
            caches.install(), caches.publish(), caches.report()
        assert not {"torch", "vllm", "sglang", "triton"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_files_arrive_with_their_modes_and_times_and_replace_nothing(start, tmp_path, caplog):
    source, target = triton(tmp_path / "a"), triton(tmp_path / "b")
    first = start("a")
    kept = {"k/launcher.so": b"so", "k/empty": b"", "k/both": b"theirs"}
    write(source, kept | {"k/lock": b"", "k/tmp.pid_1_a/x": b"x", ".1.2.tmp": b"", "locks/k": b""})
    (source / "k/link").symlink_to(source / "k/both")
    (source / "k/launcher.so").chmod(0o755)
    os.utime(source / "k/launcher.so", ns=(0, 1_234_567_890_123_456_789))
    with caplog.at_level(logging.INFO, "weightwire.integrations"):
        first.publish()
    assert "triton: 0 files from peers, 3 compiled on this host, 3 published" in caplog.text

    write(source, {"k/launcher.so": b"rewritten in place since"})
    write(target, {"k/both": b"ours"})
    second = start("b")
    assert read(target) == kept | {"k/both": b"ours"}
    assert (target / "k/launcher.so").stat().st_mtime_ns == 1_234_567_890_123_456_789
    assert [os.access(target / name, os.X_OK) for name in kept] == [True, False, False]
    second.publish()
    assert counts(second, "sources", "received", "installed", "compiled") == (["a"], 3, 2, 0)
    assert json.loads(json.dumps(second.report()))["notes"] == []


def test_two_configurations_each_get_their_own(start, tmp_path):
    for size in "12":
        caches = start(f"first-{size}", {"tp": size})
        write(triton(tmp_path / f"first-{size}"), {"k/kernel": size.encode(), size: b""})
        caches.publish()
    for size in "12":
        start(size, {"tp": size, "torch.config": "counts only for that cache"})
        assert read(triton(tmp_path / size)) == {"k/kernel": size.encode(), size: b""}
    assert counts(start("other", {"tp": "4"}), "received") == (0,)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_folder_of_every_row_travels(start, tmp_path, engine):
    first = start("a", {"engine": engine}, compile_caches=True)
    folders = [Path(f) for each in first.report()["caches"].values() for f in each["folders"]]
    assert all(folder.is_relative_to(tmp_path) for folder in folders)
    for folder in folders:
        write(folder, {"entry": bytes(folder)})
    first.publish()
    for folder in folders:
        (folder / "entry").unlink()
    second = start("a", {"engine": engine}, compile_caches=True, cache_dir=tmp_path / "other")
    assert [(folder / "entry").read_bytes() for folder in folders] == list(map(bytes, folders))
    assert sum(each["received"] for each in second.report()["caches"].values()) == len(folders)


def test_a_folder_that_names_its_own_path_goes_only_to_that_path(start, tmp_path):
    write(tmp_path / "a/.cache/tvm-ffi", {"k/build.ninja": b""})
    start("a", compile_caches="tvm_ffi").publish()
    (note,) = start("b", compile_caches="tvm_ffi").report()["notes"]
    assert "give every replica the same" in note
    assert not (tmp_path / "b/.cache/tvm-ffi").exists()


def test_replicas_that_compiled_together_agree_and_lose_nothing(start, tmp_path):
    replicas = {host: start(host) for host in "abcd"}
    for host in replicas:
        write(triton(tmp_path / host), {"common": host.encode(), f"rank_{host}/model": b"own"})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(CompileCaches.publish, replicas.values()))
    assert [caches.report()["notes"] for caches in replicas.values()] == [[]] * 4
    assert sorted(counts(each, "published")[0] for each in replicas.values()) == [1, 1, 1, 2]
    start("late")
    assert read(triton(tmp_path / "late")).keys() == {
        "common",
        *(f"rank_{h}/model" for h in "abcd"),
    }


def test_a_cache_outlives_its_maker_and_every_step(start, connect, model, tmp_path):
    write(triton(tmp_path / "a"), {"k/a": b"a"})
    (first := start("a")).publish()
    write(triton(tmp_path / "b"), {"another/model": b"b"})
    puller, sibling = start("b"), start("b")
    sibling.publish()
    assert len(snapshots(tmp_path / "b")) == 1
    first.close(), puller.close()
    assert not snapshots(tmp_path / "a")

    client = connect()
    assert client.versions(model) == []
    client.retire(model, "1")
    assert counts(start("c"), "sources") == (["b"],)
    assert read(triton(tmp_path / "c")) == {"k/a": b"a"}
    client.retire(f"compile-caches/{model}", "1")
    assert counts(start("d"), "received") == (0,)


def test_an_entry_that_is_being_written_waits_for_the_next_publication(start, tmp_path):
    first, source = start("a"), triton(tmp_path / "a")
    write(source, {"done/kernel": b"whole", "busy/.committed": b""})
    with open(source / "busy/kernel.so", "wb", buffering=0) as output:
        output.write(b"half")
        first.publish()
        start("b")
        assert read(triton(tmp_path / "b")) == {"done/kernel": b"whole"}
        output.write(b", and the rest")
    first.publish()
    start("c")
    assert read(triton(tmp_path / "c")) == read(source)


def test_a_part_too_many_is_noted_with_the_way_out(start, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "MAX_PARTS", 1)
    first = start("a")
    for name in "kl":
        write(triton(tmp_path / "a"), {f"{name}/a": b"a"})
        first.publish()
    assert "its 1 parts already: to start afresh, retire" in first.report()["notes"][0]


def test_over_the_limit_only_what_this_start_compiled_travels(start, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 5000)
    write(triton(tmp_path / "a"), {"another/model": bytes(5000)})
    (first := start("a")).publish()
    assert "over the limit" in first.report()["notes"][0]
    write(triton(tmp_path / "a"), {"k/a": b"a"})
    first.publish()
    start("b")
    assert read(triton(tmp_path / "b")) == {"k/a": b"a"}


def test_a_home_is_never_taken_for_a_cache(start, tmp_path, monkeypatch):
    write(tmp_path / "a", {"diary": b""})
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "a"))
    (caches := start("a")).publish()
    assert counts(caches, "folders", "published") == ([], 0)
    assert "holds more than a cache" in caches.report()["notes"][0]


@pytest.mark.parametrize(
    "index", ["[", "[]", '{"triton/../out": [0, 1, 0, false]}', '{"triton/k": [0, 2, 0, false]}']
)
def test_a_bad_snapshot_is_passed_over(start, connect, model, tmp_path, index):
    (variant,) = counts(start("a"), "variant")
    write(tmp_path / "bad", {"data": b"x", "index.json": index.encode()})
    connect().publish(f"compile-caches/{model}", "1", tmp_path / "bad", variant=f"{variant}.0")
    caches = start("b")
    assert "triton was not received" in caches.report()["notes"][0]
    assert counts(caches, "served") == (0,)
    assert not (tmp_path / "b/.triton").exists()


def test_nothing_is_installed_through_a_link_or_into_a_file(start, tmp_path):
    write(triton(tmp_path / "a"), {"k/a": b"a"})
    start("a").publish()
    (tmp_path / "outside").mkdir()
    triton(tmp_path / "b").mkdir(parents=True)
    (triton(tmp_path / "b") / "k").symlink_to(tmp_path / "outside")
    assert (counts(start("b"), "installed"), read(tmp_path / "outside")) == ((0,), {})
    write(tmp_path / "c", {".triton": b"a file"})
    assert "triton was not installed" in start("c").report()["notes"][0]


def test_no_coordinator_fails_nothing(start, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    caches = start("a", address=address, timeout=3600)
    write(triton(tmp_path / "a"), {"k/a": b"a"})
    caches.publish()
    assert ["cannot be reached" in note for note in caches.report()["notes"]] == [True, True]
    assert counts(caches, "compiled", "published") == (1, 0)


def test_a_dead_peer_is_replaced_and_its_snapshot_removed(ranks, start, connect, model, tmp_path):
    dying, heir = ranks("a", "b")
    write(triton(tmp_path / "a"), {"k/a": b"a"})
    dying.call("do", "publish")
    kill(dying)
    (orphan,) = snapshots(tmp_path / "a")
    assert "triton was not received" in heir.call("do", "install")["notes"][0]
    write(triton(tmp_path / "b"), {"k/a": b"b"})
    report = heir.call("do", "publish")
    assert (report["caches"]["triton"]["published"], len(report["notes"])) == (1, 1)
    connect().retire(f"compile-caches/{model}", "1")
    start("a")
    assert not orphan.exists()


def test_eight_installers_never_expose_a_partial_file(ranks, tmp_path):
    source, target, rng = triton(tmp_path / "a"), triton(tmp_path / "b"), random.Random(0)
    files = {
        f"{k}/{n}.cubin": rng.randbytes(rng.randrange(1 << 19)) for k in range(24) for n in "az"
    }
    write(source, files)
    for k in range(24):
        children = {n: str(source / f"{k}/{n}.cubin") for n in "az"}
        write(source, {f"{k}/__grp__k.json": json.dumps({"child_paths": children}).encode()})
        if k % 2:  # Triton makes an entry's folder when it first looks for it.
            (target / str(k)).mkdir(parents=True)
    first, *installers = ranks("a", *"b" * 8)
    first.call("do", "publish")
    write(target, {".weightwire/staging/0/a.cubin": b"left by an installer that died"})

    def look():
        """Returns how many entries are complete."""
        for group in (groups := list(target.glob("[0-9]*/__grp__k.json"))):
            children = json.loads(group.read_bytes())["child_paths"].values()
            assert [Path(child).parent for child in children] == [group.parent] * 2
            assert all(map(os.path.exists, children))
        for path in target.glob("[0-9]*/*.cubin"):
            assert path.stat().st_size == len(files[str(path.relative_to(target))])
        return len(groups)

    def watch():
        while not done.is_set():
            look()

    with ThreadPoolExecutor(1) as pool:
        done = threading.Event()
        watcher = pool.submit(watch)
        try:
            for installer in installers:
                installer.begin("do", "install")
            reports = [report["caches"]["triton"] for report in results_of(installers)]
        finally:
            done.set()
        watcher.result()
    assert look() == 24
    assert {name: data for name, data in read(target).items() if "grp" not in name} == files
    assert [report["received"] for report in reports] == [72] * 8
    assert sum(report["installed"] for report in reports) == 72
    assert sum(bool(report["sources"]) for report in reports) == 1, "one pull for the host"
