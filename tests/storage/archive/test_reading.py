"""The verbs, on versions that only the archive has."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import weightwire as ww
from tests.conftest import NOBODY
from tests.support.archives import command, file_of, flip, history, listed, names, save, save_all
from tests.support.devices import DEVICE_PAIRS, passing_tensors_on, torch_device
from tests.support.layouts import assert_same_bytes, blank_like, noise, untouched
from tests.support.steps import (
    BLOCK,
    assert_exact,
    assert_was_delta,
    copy_of,
    cut,
    nbytes,
    stepped,
    weights,
)
from tests.support.waiting import eventually
from weightwire.layout.dtypes import DTYPES
from weightwire.storage.archive import chain, writing
from weightwire.transfer.origins import archive_source
from weightwire.transfer.reading.source import NotYet

STEPS = history(weights(), 4)
SMALL = history({"w": noise((40, 100), torch.bfloat16)}, 20)


def test_every_verb_with_no_coordinator(alone, root):
    trainer, reader = alone(), alone()
    assert reader.versions("m") == []
    for version, step in enumerate(STEPS[:3]):
        save(trainer, "m", version, step, metadata={"step": version})
    trainer.close()
    assert [(v.version, v.holders, v.complete) for v in reader.versions("m")] == [
        (version, 1, True) for version in "012"
    ]
    assert reader.wait("m") == reader.wait("m", after="0") == alone().wait("m", after="1") == "2"
    info = reader.describe("m", "1")
    assert (info.metadata, info.holders, info.nbytes) == ({"step": 1}, 1, nbytes(STEPS[1]))
    assert info.tensors["up"] == ((600, 1001), "bfloat16")
    assert_same_bytes(dict(reader.stream("m", "1")), STEPS[1])
    holding = reader.pull("m", "2")
    assert_same_bytes(holding.tensors, STEPS[2])
    assert [(s.transport, s.address) for s in holding.report.sources] == [("storage", str(root))]
    assert_same_bytes(load_file(file_of(root, 0, ".safetensors")), STEPS[0])
    with pytest.raises(ww.NotFound, match=r"archive .* has no such version.*cannot be reached"):
        reader.pull("m", "3", timeout=0.1)
    with pytest.raises(ww.Unavailable, match="later than '2'"):
        alone().wait("m", after="2", timeout=0.1)


@pytest.mark.parametrize("how", ["none", "coordinator", "peers"])
def test_waiting_for_a_version_that_is_yet_to_be_saved(alone, connect, root, model, how):
    settings = {"peers": NOBODY} if how == "peers" else {}
    reader = connect(archive=root) if how == "coordinator" else alone(**settings)
    save(trainer := alone(), model, 0, SMALL[0])
    with ThreadPoolExecutor() as pool:
        waited, pulled = pool.submit(reader.wait, model, "0"), pool.submit(reader.pull, model, "1")
        save(trainer, model, 1, SMALL[1])
        assert waited.result() == "1"
        assert_same_bytes(pulled.result().tensors, SMALL[1])


@pytest.mark.parametrize(("theirs", "ours"), DEVICE_PAIRS)
def test_a_reader_takes_the_deltas_from_whatever_it_has(alone, theirs, ours):
    with passing_tensors_on(theirs):
        save_all(alone(staging_device=torch_device(theirs)), "m", STEPS)
    for have, most in ((2, 0.01), (0, 0.03), (3, 0)):
        into = {name: t.to(torch_device(ours), copy=True) for name, t in STEPS[have].items()}
        with passing_tensors_on(ours):
            report = alone().pull("m", "3", into).report
        assert_same_bytes(into, STEPS[3])
        assert report.wire_bytes <= most * report.nbytes
    with passing_tensors_on(ours):
        alone().pull("m", "1", into)
    assert_same_bytes(into, STEPS[1])


@pytest.mark.parametrize("how", [{}, {"serve": False}, {"staged": True}])
def test_deltas_across_resharding(alone, how):
    save_all([alone(), alone()], "m", STEPS)
    reader, into = alone(), cut(weights(9), 1, 3, 1)
    for version in (0, 1, 3):
        holding = reader.pull("m", str(version), into, **how)
        holding.apply() if how.get("staged") else None
        assert_exact(into, STEPS[version])
        assert_was_delta(holding.report, 0.06) if version else None


def test_slices_that_changed_behind_the_readers_back_are_not_patched(alone):
    save_all([alone(), alone()], "m", STEPS[:2])
    reader, into = alone(), cut(weights(9), 1, 3, 1)
    reader.pull("m", "0", into).release()
    into["down"].tensor.view(torch.int16)[1000, 3] += 1
    report = reader.pull("m", "1", into).report
    assert_exact(into, STEPS[1])
    assert 0.2 * report.nbytes < report.wire_bytes < nbytes(STEPS[1])


def test_a_slice_is_not_patched_twice(alone, monkeypatch):
    """Here the claim fails after some of its parcels were patched."""
    save_all([alone(), alone()], "m", STEPS[:2])
    reader, into = alone(), cut(weights(9), 1, 3, 1)
    reader.pull("m", "0", into).release()
    into["down"].tensor.view(torch.int16)[1000, 3] += 1
    read, failed = archive_source.ArchiveSource.read, set()

    def fail_once(source, *arguments):
        if source.id not in failed:
            failed.add(source.id)
            raise NotYet
        return read(source, *arguments)

    monkeypatch.setattr(archive_source.ArchiveSource, "read", fail_once)
    reader.pull("m", "1", into)
    assert failed
    assert_exact(into, STEPS[1])


def test_narrow_slices_of_a_large_tensor_and_casts(alone):
    whole = {"w": torch.arange(3000 * 700.0).view(3000, 700)}
    save(alone(), "m", 0, whole)
    into = {"w": ww.Shard(torch.zeros(3000, 5, dtype=torch.bfloat16), (0, 11), (3000, 700))}
    alone(buffer_bytes="1MiB").pull("m", "0", into, cast=True)
    assert_exact(into, {"w": whole["w"].bfloat16()})


def test_every_dtype_with_ties_and_several_shards_of_a_name(alone, root):
    kinds = filter(None, (getattr(torch, dtype.name, None) for dtype in DTYPES))
    first = {str(kind): noise((301, 3), kind, seed) for seed, kind in enumerate(kinds)}
    first |= {"__metadata__": noise((3,)), "none": torch.zeros(0), "one": torch.tensor(-0.0)}
    first |= {"split": noise((6, 50)), "split#26": noise((5,))}
    trainer = alone()
    for version, step in enumerate(steps := history(first, 2)):
        halves = [ww.Shard(step["split"][at : at + 3], (at, 0), (6, 50)) for at in (0, 3)]
        save(trainer, "m", version, step | {"split": halves, "tied": step["torch.int8"]})
    assert_same_bytes(alone().pull("m", "1").tensors, steps[1] | {"tied": steps[1]["torch.int8"]})
    assert not listed(root)[1]["whole"]
    assert len(load_file(file_of(root, 0, ".safetensors"))) == len(first) + 1


def test_whole_versions_bound_the_chain_and_still_have_a_delta(alone, root):
    save_all(alone(), "m", SMALL)
    assert [int(each["version"]) for each in listed(root) if each["whole"]] == [0, 16]
    assert_was_delta(alone().pull("m", "17", into := copy_of(SMALL[15])).report, 0.05)
    assert_same_bytes(into, SMALL[17])
    assert_same_bytes(alone().pull("m", "15").tensors, SMALL[15])


def test_what_is_written_whole(alone, root):
    first, trainer = STEPS[0], alone()
    dense = first | {"down": torch.cat([STEPS[1]["down"][:800], noise((201, 600), torch.bfloat16)])}
    steps = [first, dense, dense, weights(5), weights(5) | {"norm": noise((3,))}]
    save_all(trainer, "m", steps)
    trainer.publish("m", "unsaved", unsaved := stepped(steps[-1], 1), delta=True)
    save(trainer, "m", 5, last := stepped(unsaved, 2))
    assert [each["whole"] for each in listed(root)] == [True, False, False, True, True, True]
    for version, step in enumerate([*steps, last]):
        assert_same_bytes(alone().pull("m", str(version)).tensors, step)


def test_workers_of_one_region_read_it_once(alone, connect, root, model, monkeypatch):
    steps = history(weights(rows=1500), 2)
    save_all([alone(), alone()], model, steps)
    workers = [(connect(archive=root, transport="tcp"), blank_like(steps[0])) for _ in range(3)]
    for version, step in enumerate(steps):
        with ThreadPoolExecutor(3) as pool:
            pulls = [
                pool.submit(client.pull, model, str(version), into) for client, into in workers
            ]
        reports = [pull.result().report for pull in pulls]
        stored = sum(s.nbytes for r in reports for s in r.sources if s.transport == "storage")
        assert stored == pytest.approx(reports[0].wire_bytes, rel=0.1)
        for report, (_, into) in zip(reports, workers, strict=True):
            assert_same_bytes(into, step)
            assert_was_delta(report) if version else None
    assert [info.holders for info in workers[0][0].versions(model)] == [1, 4]


def test_a_pull_goes_on_from_the_archive_when_its_holder_goes(connect, root, model):
    tensors, begun = weights(rows=1500), threading.Event()
    holding = connect(archive=root, max_upload_rate="2MB").publish(model, "0", tensors)
    reader, into = connect(archive=root, transport="tcp"), blank_like(tensors)

    def pull():
        ww.telemetry.progress_listener.set(lambda *_: begun.set())
        return reader.pull(model, "0", into).report

    with ThreadPoolExecutor() as pool:
        report = pool.submit(pull)
        assert begun.wait(20)
        holding.save()
        holding.release(timeout=0)
    assert {source.transport for source in report.result().sources} == {"tcp", "storage"}
    assert_same_bytes(into, tensors)


def test_the_newer_record_of_a_name_wins_over_a_regions_holders(alone, connect, root, model):
    trainer, stale, reader = alone(), connect(archive=root), connect(archive=root)
    save_all(trainer, model, SMALL[:2])
    stale.pull(model, "0")
    assert reader.wait(model) == "1"
    trainer.retire(model, "0")
    save(trainer, model, 0, SMALL[5])
    assert names(reader, model) == ["1", "0"]
    assert reader.wait(model, after="1") == "0"
    assert_same_bytes(reader.pull(model, "0").tensors, SMALL[5])


def test_pulls_and_saves_leave_nothing_for_the_garbage_collector(alone):
    trainers, reader = [alone(), alone()], alone()
    gc.disable()
    try:
        live, into = copy_of(STEPS[0]), cut(STEPS[2], 1, 2, 0)
        storages = [weakref.ref(t.untyped_storage()) for t in (live["up"], into["up"].tensor)]
        save(trainers[0], "solo", 0, live)
        save_all(trainers, "m", STEPS[:2])
        for version in "01":
            reader.pull("m", version, into).release()
        del live, into
        eventually(lambda: not any(storage() for storage in storages))
    finally:
        gc.enable()


def test_ranks_that_disagree_are_refused(alone):
    for rank in range(2):
        alone().publish("m", "0", weights(rank), rank=rank, world_size=2, run="r").save()
    with pytest.raises(ww.LayoutMismatch, match="Ranks 0 and 1 hold the same part"):
        alone().pull("m", "0", into := blank_like(STEPS[0]))
    assert untouched(into)


DAMAGE = {
    "flipped": lambda path: flip(path, path.stat().st_size // 2),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "gone": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("version", "suffix"), [(0, ".safetensors"), (1, ".delta"), (1, ".index")])
def test_damage_is_an_error_that_names_the_file(alone, root, version, suffix, damage):
    save_all(alone(), "m", SMALL[:3])
    DAMAGE[damage](file_of(root, version, suffix))
    with pytest.raises((ww.TransferFailed, ww.Unavailable), match=r"/data/.*(damaged|not there)"):
        alone(timeout=100).pull("m", "2")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_delta_gives_way_to_whole_blocks(alone, root, monkeypatch, damage):
    monkeypatch.setattr(writing, "MAX_CHAIN", 0)
    save_all(alone(), "m", STEPS[:2])
    DAMAGE[damage](file_of(root, 1, ".delta"))
    report = alone().pull("m", "1", into := copy_of(STEPS[0])).report
    assert_same_bytes(into, STEPS[1])
    assert report.wire_bytes < 2 * BLOCK or damage == "gone"


@pytest.mark.parametrize("reads_before", [0, 1, 3])
def test_a_prune_during_a_read(alone, root, monkeypatch, reads_before):
    save_all(alone(), "m", [*history(weights(rows=1500), 2), weights(7)])
    read, count = chain.Chain.read, iter(range(99))

    def prune_first(*arguments):
        if next(count) == reads_before:
            assert len(command(root, "prune", "--keep", 1)["removed"]) == 2
        return read(*arguments)

    monkeypatch.setattr(chain.Chain, "read", prune_first)
    with pytest.raises(ww.TransferFailed, match="pruned"):
        alone(timeout=100).pull("m", "1")


def test_an_archive_that_cannot_be_read_stops_only_those_who_need_it(connect, root, model):
    root.write_text("a file")
    connect().publish(model, "0", SMALL[0])
    reader = connect(archive=root / "below")
    assert_same_bytes(reader.pull(model, "0").tensors, SMALL[0])
    with pytest.raises(ww.InvalidInput, match="s3://"):
        ww.connect(archive="https://example.invalid/archive")
