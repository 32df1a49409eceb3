"""The files that fetches and caches keep. Most are ignored when they make no sense."""

import os

import numpy as np

from tests.reliability.fuzz.base import Target, each, fresh_folder, target
from tests.support.canned import dumped
from weightwire.integrations.compile_caches import pack
from weightwire.integrations.compile_caches.install import install
from weightwire.modelexpress.server.models import snapshots
from weightwire.settings import Settings
from weightwire.storage.fetching import leftovers
from weightwire.storage.fetching.cache import Cache
from weightwire.storage.fetching.journal import Journal, key_of
from weightwire.storage.hub.cache import HubCache
from weightwire.storage.names import WORK, Choice, catalog_of_files, is_safe

_COMMIT = "c" * 40


@target
def journal():
    path = fresh_folder("fetched", {}) / "journal"
    records = np.array([[key_of("file"), 5, block, 9] for block in (0, 1, 0)], dtype=np.uint64)
    Journal(path).add(records)

    def check(data):
        path.write_bytes(data)
        blocks, digests = (opened := Journal(path)).recall("file", None, 4)
        assert len(blocks) == len(digests) and set(blocks.tolist()) <= {0, 1, 2, 3}
        opened.add(records)
        opened.keep_only(records[:1, 0], records[:1, 1])
        assert {0, 1} <= set(Journal(path).recall("file", 5, 4)[0].tolist())

    return Target(check, each(path.read_bytes()))


@target
def cache_records():
    cache = Cache(Settings(cache_dir=str(fresh_folder("cache", {}))))
    lease = cache.enter("org/m", "1")
    cache.reserve(lease, {"a/file": 4}, lambda: None)
    snapshot = snapshots.Snapshot("org/m", "1", _COMMIT, {"a/file": 4})
    snapshots.record(snapshot, lease.path, as_newest=True)
    catalog, removed = catalog_of_files([("new", 1)]), []
    leftovers.sweep(lease.path, "m", catalog_of_files([("old", 1)]), Choice(), removed.append)
    hub = HubCache(fresh_folder("hub", {}), "org/m")
    hub.remember("main", _COMMIT, {"file": {"size": 4, "blob_id": _COMMIT}}, is_sure=True)
    (blob := hub.root / "blob").write_bytes(b"data")
    hub.checked.add([(blob, _COMMIT)])
    paths = [lease.path / WORK / name for name in ("entry.json", "modelexpress.json")]
    paths += [lease.path / WORK / "fetched.json", hub.root / "trees" / f"{_COMMIT}.json"]
    paths += [hub.root / "refs/main", hub.checked._path]

    def check(*texts):
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text)
        hub.tree(_COMMIT), hub.commit_of("main"), hub.checked.wrong_among([(blob, _COMMIT)])
        leftovers.sweep(lease.path, "m", catalog, Choice(), removed.append)
        assert not removed
        for entry, _ in cache.survey():
            assert all(map(is_safe, entry.files)) and float(entry.nbytes) >= 0
            entry.missing(), entry.damaged()
        for found, _ in snapshots.recorded(cache, "org/m"):
            assert all(is_safe(name) and 0 <= n < 2**63 for name, n in found.sizes.items())

    seed = [path.read_bytes() for path in paths[:-1]]
    return Target(check, [[*seed, dumped({_COMMIT: "stamp"})]])


@target
def compile_cache_pack():
    def check(index, group):
        snapshot = fresh_folder("snapshot", {pack.INDEX: index, pack.DATA: group.ljust(200)})
        files, root = pack.read_index(snapshot), fresh_folder("live", {f"{WORK}/install.lock": b""})
        assert install(snapshot, files, root) == len(files)
        assert sorted(os.listdir()) == ["live", "snapshot"]

    index = {"triton/k/__grp__k.json": pack.Packed(0, 200, 10**18, False)}
    index["triton/k/k.so"] = pack.Packed(8, 16, 10**18, True)
    return Target(check, [(dumped(index), dumped({"child_paths": {"k.so": "/old/k/k.so"}}))])
