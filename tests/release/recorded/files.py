"""A fetched folder, both caches, an archive, and a compile cache's snapshot."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import weightwire as ww
from tests.release.recorded.common import FOLDER, MODEL, step
from tests.support import archives
from tests.support import hub as hubs
from tests.support.commands import running
from tests.support.files import write_files
from weightwire.integrations.compile_caches import CompileCaches
from weightwire.modelexpress.server.models import snapshots

FILES = {
    "config.json": b'{"a": 1}',
    "notes/a.txt": b"hello\n",
    "weights.bin": bytes(range(250)) * 5,
}
KERNELS = {"ABC/kernel.cubin": b"\x7fELF", "ABC/kernel.ttir": b"module {}"}
COMMIT = "c0" * 20


def copy_of(name, folder):
    return Path(shutil.copytree(FOLDER / "files" / name, folder / name, symlinks=True))


@contextmanager
def hub_with(files, home, commit=COMMIT):
    """Yields a Hub on loopback that this process uses, with its cache in `home`."""
    hub = hubs.Hub()
    try:
        with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
            real = hub._blob_id  # Of a commit, it is given 16 random bytes.
            patch.setattr(hub, "_blob_id", lambda body: commit if len(body) == 16 else real(body))
            hub.push(write_files(Path(scratch), files), MODEL)
            hubs.use_in_this_process(hub, home, patch)
            yield hub
    finally:
        hub.stop()


def record(folder):
    cache = folder / "cache"
    with ww.serve() as server, mock.patch.dict("os.environ", WEIGHTWIRE_NAME="recorder"):
        with hub_with(FILES, folder / "hub"):
            with running("seed", MODEL, "--server", server.address, "--cache-dir", cache) as ready:
                sizes = {name: len(data) for name, data in FILES.items()}
                snapshot = snapshots.Snapshot(ready["model"], COMMIT, COMMIT, sizes)
                snapshots.record(snapshot, Path(ready["path"]), as_newest=True)
            with ww.connect(server.address, cache_dir=cache) as client:
                client.fetch(MODEL, folder / "folder", serve=False)
                client.fetch(MODEL, serve=False)
        with (
            ww.connect(server.address, archive=folder / "archive") as first,
            ww.connect(server.address, archive=folder / "archive") as second,
        ):
            for number in range(3):
                archives.save([first, second], MODEL, f"step {number}", step(number), run="run")
        with (
            tempfile.TemporaryDirectory() as scratch,
            mock.patch.dict("os.environ", TRITON_CACHE_DIR=f"{scratch}/triton"),
            ww.connect(
                server.address, cache_dir=f"{scratch}/own", compile_caches="triton"
            ) as client,
            CompileCaches(client, MODEL) as caches,
        ):
            caches.install()
            write_files(Path(scratch, "triton"), KERNELS)
            caches.publish()
            (packed,) = Path(scratch, "own").glob(".compile-caches*/*/files")
            shutil.copytree(packed, folder / "compile-cache")
