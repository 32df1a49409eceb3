"""Loading local files onto a device: through pinned buffers, and by GPUDirect Storage.

Without a GPU, NIXL's POSIX backend stands in for GDS_MT. It takes the same calls, for host memory.
"""

import os
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.devices import passing_tensors_on, torch_device
from tests.support.files import some_bytes, write_checkpoint
from tests.support.hub import use_in_this_process
from tests.support.layouts import assert_same_bytes, blank_like
from weightwire.layout.columns import ints
from weightwire.memory import accelerator
from weightwire.memory.regions import HOST
from weightwire.memory.window import Window
from weightwire.storage.disk import cufile
from weightwire.storage.reading.stored import Stored
from weightwire.transfer.origins import gpu_direct, storage_source
from weightwire.transport import nixl_files
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl_library import bindings

ON_A_DEVICE = pytest.mark.parametrize(
    "device", ["staged", pytest.param("cuda", marks=pytest.mark.gpu)]
)
LARGE = layouts.plain(count=4, size=750_001)


def load(client, folder, into, device="staged", **options):
    with passing_tensors_on(device):
        return client.load(folder, into, **options)


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


@pytest.fixture
def gds(monkeypatch, tmp_path):
    """A machine with GDS, whose files are all cold. Notes what NIXL has read."""
    seen, lock = SimpleNamespace(nbytes=0, after_read=lambda: None), threading.Lock()
    read = nixl_files.FileReader.read

    def noting_read(self, fd, positions, runs, device):
        read(self, fd, positions, runs, device)
        with lock:
            seen.nbytes += int(runs[:, 1].sum())
            seen.after_read()

    monkeypatch.setattr(nixl_files.FileReader, "read", noting_read)
    monkeypatch.setattr(nixl_files, "BACKEND", "POSIX")
    monkeypatch.setattr(cufile, "_DRIVER", tmp_path)
    monkeypatch.setattr(cufile, "prepare", lambda fd: None)
    monkeypatch.setattr(accelerator, "is_nvidia", lambda: True)
    monkeypatch.setattr(gpu_direct, "is_cached", lambda *_: False)
    monkeypatch.delenv("CUFILE_FORCE_COMPAT_MODE", raising=False)
    return seen


@ON_A_DEVICE
def test_all_lanes_read_at_once_and_some_read_while_another_copies(
    connect, tmp_path, monkeypatch, device
):
    monkeypatch.setattr(
        storage_source, "usable_cores", lambda: 8
    )  # Twice as many as whole buffers.
    monkeypatch.setattr(cufile, "_DRIVER", tmp_path / "absent")
    all_reading, lanes, copying = threading.Barrier(8), set(), threading.Event()
    read_meanwhile, is_first = threading.Event(), iter([True])
    read, scatter = Stored.read, Window.scatter

    def read_together(*arguments, **options):
        if threading.get_ident() not in lanes:
            lanes.add(threading.get_ident())
            all_reading.wait(20)
        began_during_copy = copying.is_set()
        read(*arguments, **options)
        if began_during_copy:
            read_meanwhile.set()

    def copy_slowly_once(window):
        assert window.buffer.pinned
        if next(is_first, False):
            copying.set()
            assert read_meanwhile.wait(20)
        scatter(window)

    monkeypatch.setattr(Stored, "read", read_together)
    monkeypatch.setattr(Window, "scatter", copy_slowly_once)
    tensors = layouts.plain(count=9)
    into = blank_like(tensors, torch_device(device))
    holding = load(connect(buffer_bytes="8MiB"), write_checkpoint(tmp_path, tensors), into, device)
    assert_same_bytes(into, tensors)
    assert (len(lanes), holding.report.fallbacks) == (8, ())


@pytest.mark.parametrize("files", [1, 3])
def test_large_tensors_come_through_nixl_alone_and_are_served_on(connect, tmp_path, gds, files):
    into = blank_like(LARGE)
    holding = load(connect(), write_checkpoint(tmp_path, LARGE, files), into)
    assert_same_bytes(into, LARGE)
    assert (holding.report.fallbacks, holding.report.wire_bytes) == ((), nbytes(LARGE))
    assert gds.nbytes > 0.9 * nbytes(LARGE)  # A short end of a tensor may be a piece by itself.
    copy = connect(transport="tcp").pull(holding.model, holding.version)
    assert [source.transport for source in copy.report.sources] == ["tcp"]
    assert_same_bytes(copy.tensors, LARGE)


def test_a_model_in_the_hubs_cache_comes_through_nixl(connect, tmp_path, gds, hub, monkeypatch):
    use_in_this_process(hub, tmp_path / "cache", monkeypatch)
    hub.push(write_checkpoint(tmp_path / "repo", LARGE))
    with ww.serve() as coordinator:
        connect(coordinator.address).fetch("org/model", serve=False)
        load(connect(coordinator.address), "org/model", into := blank_like(LARGE), serve=False)
    assert_same_bytes(into, LARGE)
    assert gds.nbytes > 0


def test_a_ranks_rows_come_through_nixl_and_its_neighbours_stay(connect, tmp_path, gds):
    whole = layouts.noise((3000, 1001))
    parent = layouts.guarded((1002, 1001), whole.dtype, "cpu")
    into = {"w": ww.Shard(parent[1:-1], (7, 0), whole.shape)}
    load(connect(), write_checkpoint(tmp_path, {"w": whole}), into)
    assert_same_bytes({"w": parent[1:-1]}, {"w": whole[7:1007]})
    assert layouts.untouched({"first": parent[0], "last": parent[-1]})
    assert gds.nbytes > 0


@pytest.mark.parametrize("case", ["columns", "strided", "cast", "small"])
def test_what_is_not_a_long_run_at_both_ends_is_staged_quietly(connect, tmp_path, gds, case):
    whole = torch.linspace(0, 1, 1_000_000).view(1000, 1000)
    expected = {"columns": whole[:, :600], "cast": whole.half()}.get(case, whole)
    view = layouts.guarded(expected.shape, expected.dtype, "cpu")
    view = view.T if case == "strided" else view
    tensors, into = {"w": whole}, {"w": ww.Shard(view, (0, 0), whole.shape)}
    if case == "small":
        tensors = {str(n): part.clone() for n, part in enumerate(whole.split(10))}
        into = {str(n): part for n, part in enumerate(view.split(10))}
    holding = load(connect(), write_checkpoint(tmp_path, tensors), into, cast=True)
    assert_same_bytes({"w": view}, {"w": expected})
    assert (gds.nbytes, holding.report.fallbacks) == (0, ())


@pytest.mark.parametrize(
    "arrange",
    [
        lambda patch: patch.setattr(cufile, "_DRIVER", cufile._DRIVER / "absent"),
        lambda patch: patch.setenv("CUFILE_FORCE_COMPAT_MODE", "true"),
        lambda patch: patch.setattr(accelerator, "is_nvidia", lambda: False),
        lambda patch: patch.setattr(gpu_direct, "is_cached", lambda *_: True),
    ],
    ids=["no driver", "turned off", "another vendor", "in the page cache"],
)
def test_where_it_is_not_expected_nothing_is_said(
    connect, tmp_path, gds, monkeypatch, caplog, arrange
):
    arrange(monkeypatch)
    holding = load(connect(), write_checkpoint(tmp_path, LARGE), into := blank_like(LARGE))
    assert_same_bytes(into, LARGE)
    assert (gds.nbytes, holding.report.fallbacks) == (0, ())
    assert "GPUDirect" not in caplog.text


def refuse(fd):
    raise cufile.NotDirect("there is no direct path")


def read_past_the_end_after_once(monkeypatch):
    read, is_first = nixl_files.FileReader.read, iter([True])

    def spoilt(self, fd, positions, runs, device):
        shift = 0 if next(is_first, False) else os.fstat(fd).st_size - positions.max() - 1000
        read(self, fd, positions + shift, runs, device)

    monkeypatch.setattr(nixl_files.FileReader, "read", spoilt)


@pytest.mark.parametrize(
    ("arrange", "reason"),
    [
        (lambda patch: patch.setattr(nixl_files, "installed_package", lambda: None), "extra"),
        (lambda patch: patch.setattr(nixl_files, "BACKEND", "ABSENT"), "needs libcufile"),
        (lambda patch: patch.setattr(cufile, "prepare", refuse), "no direct path"),
        (read_past_the_end_after_once, "failed to read a file"),
    ],
    ids=["no NIXL", "no backend", "compatibility mode", "a short read midway"],
)
def test_any_failure_is_told_once_and_loses_nothing(
    connect, tmp_path, gds, monkeypatch, arrange, reason
):
    arrange(monkeypatch)
    holding = load(connect(), write_checkpoint(tmp_path, LARGE), into := blank_like(LARGE))
    assert_same_bytes(into, LARGE)
    (told,) = holding.report.fallbacks
    assert told.startswith("GPUDirect Storage was passed over")
    assert reason in told
    assert holding.report.wire_bytes == nbytes(LARGE)


@pytest.mark.parametrize("shrinks", [False, True])
def test_a_file_that_changes_during_a_direct_read_is_an_error(connect, tmp_path, gds, shrinks):
    tensors = {"w": layouts.noise((100_000,))}  # One piece, so no later read could notice.
    file = write_checkpoint(tmp_path, tensors) / "model.safetensors"
    gds.after_read = lambda: os.truncate(file, 1000) if shrinks else os.utime(file, (0, 0))
    with pytest.raises(ww.TransferFailed, match="changed while it was read"):
        load(connect(), tmp_path, blank_like(tensors))
    assert gds.nbytes == nbytes(tensors)


def test_nothing_stays_registered_after_a_read_or_a_failure(tmp_path, gds):
    (tmp_path / "file").write_bytes(data := some_bytes(5000))
    into, reader, nixl = torch.zeros(4000, dtype=torch.uint8), nixl_files.FileReader(1), bindings()
    runs = ints([(into.data_ptr(), 4000)])
    reader.start()
    with (tmp_path / "file").open("rb") as file:
        with pytest.raises(LinkError, match="failed to read a file"):
            reader.read(file.fileno(), ints([1001]), runs, HOST)
        reader.read(file.fileno(), ints([1000]), runs, HOST)
        for segment, run in (
            (nixl.DRAM_SEG, (into.data_ptr(), 4000, 0)),
            (nixl.FILE_SEG, (0, 5000, file.fileno())),
            (nixl.FILE_SEG, (0, 5001, file.fileno())),
        ):
            with pytest.raises(nixl.nixlNotFoundError):
                reader._agent.deregisterMem(nixl.nixlRegDList(segment, np.array([run], np.uint64)))
    assert layouts.raw(into) == data[1000:]


@pytest.mark.parametrize(
    ("kind", "flags", "refusal"),
    [
        ("xfs", 1 << 4, None),
        ("lustre", 1 << 0, None),
        ("ext4", 1 << 0 | 1 << 2, "no direct path to ext4"),
        ("nfs4", 1 << 4, "no direct path to nfs4"),
        ("overlay", 2**32 - 1, r"file system \(overlay\)"),
    ],
)
def test_compatibility_mode_is_foreseen(tmp_path, monkeypatch, kind, flags, refusal):
    mounts, device = tmp_path / "mountinfo", tmp_path.stat().st_dev
    mounts.write_text(
        "21 1 999:0 / / rw - tmpfs none rw\n"
        f"22 21 {os.major(device)}:{os.minor(device)} / /m rw shared:1 - {kind} /dev/a rw\n"
    )
    calls = []
    monkeypatch.setattr(cufile, "_MOUNTS", mounts)
    monkeypatch.setattr(cufile, "_status_flags", lambda: flags)
    monkeypatch.setattr(cufile.fcntl, "fcntl", lambda *call: calls.append(call[2]))
    refused = pytest.raises(cufile.NotDirect, match=refusal) if refusal else nullcontext()
    with mounts.open() as file, refused:
        cufile.prepare(file.fileno())
    assert calls == ([] if refusal else [os.O_DIRECT])


@pytest.mark.gpu
def test_a_cold_file_reaches_a_real_gpu_directly_or_says_why_not(connect, tmp_path, monkeypatch):
    reads, read = [], nixl_files.FileReader.read
    monkeypatch.setattr(nixl_files.FileReader, "read", lambda *given: reads.append(read(*given)))
    monkeypatch.setattr(gpu_direct, "is_cached", lambda *_: False)
    into = blank_like(LARGE, "cuda")
    holding = connect().load(write_checkpoint(tmp_path, LARGE), into)
    assert_same_bytes(into, LARGE)
    assert bool(reads or holding.report.fallbacks) == cufile.is_expected()


@pytest.mark.gpu
def test_the_real_backend_fills_a_real_gpu_in_whatever_mode_cufile_has(
    connect, tmp_path, gds, monkeypatch
):
    monkeypatch.setattr(nixl_files, "BACKEND", "GDS_MT")
    # cuFile refuses a descriptor with O_NONBLOCK, which the real `prepare` clears.
    monkeypatch.setattr(cufile, "prepare", lambda fd: os.set_blocking(fd, True))
    monkeypatch.chdir(tmp_path)  # cuFile writes its log there.
    into = blank_like(LARGE, "cuda")
    try:
        torch.cuda.gds.GdsFile("probe", os.O_CREAT | os.O_RDWR)
    except RuntimeError as error:
        pytest.skip(f"cuFile takes no file here, as happens without udev: {error}")
    holding = connect().load(write_checkpoint(tmp_path / "model", LARGE), into)
    assert_same_bytes(into, LARGE)
    if any("needs libcufile" in told or "extra" in told for told in holding.report.fallbacks):
        pytest.skip("needs NIXL and cuFile")
    assert (gds.nbytes > 0, holding.report.fallbacks) == (True, ())
